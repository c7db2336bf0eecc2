"""Traces of several workers, and which of them holds the others back."""

from collections.abc import Mapping
from dataclasses import dataclass

from keras_perfkit._tables import Table, Tabular, format_ms
from keras_perfkit.records.traces import TraceSummary

# Equal workers also reach a collective at slightly different times.
NOTABLE_LAG_SHARE = 0.25


def find_straggler(traces: Mapping[str, TraceSummary]) -> tuple[str | None, str]:
    """Its name, if there is one, and a sentence. All wait for it, so it waits the least."""
    stepping = {name: each for name, each in traces.items() if each.steps and each.collective_ms}
    if len(stepping) < 2:
        return None, "Fewer than two workers have traced collectives, so they cannot be compared."
    least, *_, most = sorted(stepping, key=lambda name: stepping[name].collective_ms)
    lag_ms = stepping[most].collective_ms - stepping[least].collective_ms
    if lag_ms >= NOTABLE_LAG_SHARE * stepping[most].step_time_ms:
        return named_as_straggler(least, lag_ms)
    exchange = format_ms(stepping[least].collective_ms)
    return None, f"No worker holds the others back. Collectives take {exchange} a step."


def named_as_straggler(name: str, lag_ms: float) -> tuple[str, str]:
    return name, f"{name} holds the others back, by {format_ms(lag_ms)} a step."


@dataclass(frozen=True, repr=False)
class Captures(Tabular):
    """What `capture` returns. It shows as a table.

    Attributes:
        run_dir: The folder of the traces, for TensorBoard or XProf.
        summaries: By address.
        failures: Why each of the other addresses gave no trace.
    """

    run_dir: str
    summaries: dict[str, TraceSummary]
    failures: dict[str, str]

    @property
    def straggler(self) -> str | None:
        """The address of the worker that holds the others back, if one does."""
        return find_straggler(self.summaries)[0]

    def _table(self) -> Table:
        rows = [
            (
                address,
                f"{len(trace.steps):,}" if trace.steps else "none marked",
                format_ms(trace.step_time_ms) if trace.steps else "",
                f"{trace.input_wait_share:.0%}",
                f"{trace.collective_ms / trace.step_time_ms:.0%}",
            )
            for address, trace in self.summaries.items()
        ]
        rows += [
            (address, f"No trace: {why}", "", "", "") for address, why in self.failures.items()
        ]
        title = f"Saved in {self.run_dir}."
        if sum(each.collective_ms > 0 for each in self.summaries.values()) > 1:
            title = f"{find_straggler(self.summaries)[1]} {title}"
        return Table(title, ("worker", "steps", "step time", "input wait", "collectives"), rows)
