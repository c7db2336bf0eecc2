"""Turns the running totals of the clocks into parts that add up to the wall clock."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from keras_perfkit.records.parts import (
    CALL_BATCHES,
    CALL_STARTS,
    FIRST_BATCH,
    PAUSE,
    UNFINISHED,
    WAITING,
    Part,
)
from keras_perfkit.records.timing import FEWEST_STEADY_STEPS, CallbackCost, Counts, SteadyTimes
from keras_perfkit.system import cpu

# A `Counter` of seconds and counts, in which a callback's key is its class and its hook. The
# difference of two is a period.
Totals = Any

_TIMED = (
    *("call", "gap", "validation", "validation warm-up", "monitoring", "paused"),
    *("starting inferences", "running inferences", "between calls", "tracing again"),
    *("last pause", "last wait", "last call"),
)
# A machine's speed drifts by this much, so a first epoch is no slower unless it is by more.
_DRIFT = 1.25


class Ledger:
    """The totals are those of now, and of the beginnings of the first and the second epoch."""

    def __init__(self, now: Totals, at_first_epoch: Totals, at_second_epoch: Totals) -> None:
        self._whole, self._before = now, at_first_epoch
        self._first, self._later = at_second_epoch - at_first_epoch, now - at_second_epoch
        # The first epoch fills caches, and an epoch's opening step waits for its pipeline to
        # start. Each counts as steady only if there are too few other steps.
        choices = [
            (period, kinds)
            for kinds in (("steady",), ("steady", "opening"))
            for period in (self._later, now - at_first_epoch)
        ]
        enough = (each for each in choices if _sum(*each, "steps") >= FEWEST_STEADY_STEPS)
        self._period, self._kinds = next(enough, choices[-1])

    @cached_property
    def steady_times(self) -> SteadyTimes | None:
        period, steps = self._period, _sum(self._period, self._kinds, "steps")
        if not steps:
            return None
        call, fetch, gap = (
            1000 * _sum(period, self._kinds, each) / steps for each in ("call", "fetch", "gap")
        )
        ms_a_step, loaded = 1000 / period["steps"], period["loaded"]
        hooks = [
            CallbackCost(*key, period[key] * ms_a_step) for key in _hooks(self._whole) if key[0]
        ]
        return SteadyTimes(
            steps=round(steps),
            call_ms=call,
            fetch_ms=None if self._whole["fetches in the graph"] else fetch,
            loop_ms=gap,
            validation_ms=period["validation"] * ms_a_step,
            callbacks=tuple(sorted(hooks, key=lambda each: -each.ms_per_step)),
            cpu_share=min(period["cpu"] / period["wall"] / cpu.usable_cores(), 1.0),
            system_share=min(period["system cpu"] / (period["cpu"] or 1), 1.0),
            loader_ms=1000 * period["loader"] / loaded if loaded else None,
            loader_cpu_ms=1000 * period["loader cpu"] / loaded if loaded else 0.0,
        )

    def counts(self, steps_left: int | None, validations_left: float) -> Counts:
        whole, loaded = self._whole, self._whole["validation loaded"]
        return Counts(
            steps=whole["steps"],
            epochs=whole["epochs"],
            calls=whole["calls"],
            models=whole["models"],
            steps_left=steps_left,
            validations=whole["validations"],
            first_validation_seconds=whole["first validation"],
            validation_batches=whole["validation batches"],
            validation_loader_ms=1000 * whole["validation loader"] / loaded if loaded else None,
            validations_left=validations_left,
            inferences=whole["inferences"],
            inference_batches=whole["inference batches"],
        )

    def parts(self) -> tuple[Part, ...]:
        """The steps are one part, which only a trace can divide."""
        whole = self._whole
        profiler, first_epoch = self._excess(whole, "profiled"), self._first_epoch()
        openings = 0.0 if "opening" in self._kinds else self._excess(whole, "opening")
        if whole["epochs"] > 1 and _is_slight(openings, whole["opening call"]):
            openings = 0.0
        set_apart = whole["warm-up call"] + whole["retracing call"] + profiler + openings
        compiling = whole["warm-up call"] - whole["warm-up fetch"] + whole["validation warm-up"]
        compiling += 0 if whole["steps"] else whole["last call"]
        found = [
            *self._between_steps(openings),
            Part("compiling", compiling),
            first_epoch,
            Part("retracing", whole["retracing call"] + whole["tracing again"]),
            Part("steps", whole["call"] + whole["gap"] - set_apart - first_epoch.seconds),
            *(Part("callback", whole[key], ".".join(filter(None, key))) for key in _hooks(whole)),
            Part("validation", whole["validation"]),
            *parts_between_calls(whole),
            Part("input", whole["last wait"], UNFINISHED),
            Part("rest", whole["last call"] if whole["steps"] else 0, UNFINISHED),
            # One random pause is no cause, so it has a kind that gives no verdict.
            *[Part("rest", whole["last pause"], PAUSE)] * (whole["calls"] == 1),
            Part("monitoring", whole["monitoring"] + profiler),
        ]
        found = [each for each in found if each.seconds > 0]
        return (*found, Part("rest", max(whole["wall"] - sum(p.seconds for p in found), 0)))

    def _between_steps(self, openings: float) -> Iterator[Part]:
        """What the first epoch takes there, beyond what the later ones do, is preparing."""
        whole, later_epochs = self._whole, max(self._whole["epochs"] - 1, 1)
        has_later = whole["epochs"] > 1
        untimed = {"first": _untimed(self._first), "later": _untimed(self._later)}
        recurring = min(untimed["first"], untimed["later"] / later_epochs)
        first_wait = min(whole["warm-up fetch"], openings / later_epochs if has_later else 0)
        once = untimed["first"] - recurring + whole["warm-up fetch"] - first_wait
        yield Part("preparing", _untimed(self._before) + once + (0 if has_later else openings))
        changes = {
            "": untimed["later"] + recurring,
            FIRST_BATCH: openings + first_wait if has_later else 0,
            PAUSE: whole["paused"],
        }
        if whole["calls"] > 1:
            yield Part("starting calls", sum(changes.values()) + whole["last pause"])
        else:
            yield from (Part("between epochs", each, name) for name, each in changes.items())

    def _first_epoch(self) -> Part:
        """What its steps took beyond the pace of the later ones."""
        first, times = self._first, self.steady_times
        excess = self._excess(first, "steady") if self._period is self._later else 0.0
        if not times or _is_slight(excess, first["steady call"]):
            return Part("first epoch", 0.0)
        waiting = first["steady fetch"] - first["steady steps"] * (times.fetch_ms or 0) / 1000
        return Part("first epoch", excess, WAITING if waiting > excess / 2 else "")

    def _excess(self, period: Totals, kind: str) -> float:
        """Of some executions, over as many steady steps."""
        if not (times := self.steady_times):
            return 0.0
        return float(
            max(period[f"{kind} call"] - period[f"{kind} steps"] * times.call_ms / 1000, 0)
        )


def parts_between_calls(totals: Totals) -> tuple[Part, ...]:
    parts = (
        Part("predicting", totals["starting inferences"], CALL_STARTS),
        Part("predicting", totals["running inferences"], CALL_BATCHES),
        Part("between calls", totals["between calls"]),
    )
    return tuple(each for each in parts if each.seconds > 0)


def _is_slight(excess: float, seconds: float) -> bool:
    return seconds <= _DRIFT * (seconds - excess)


def _sum(period: Totals, kinds: tuple[str, ...], what: str) -> float:
    return float(sum(period[f"{kind} {what}"] for kind in kinds))


def _hooks(period: Totals) -> list[tuple[str, str]]:
    return [key for key in period if isinstance(key, tuple)]


def _untimed(period: Totals) -> float:
    timed = sum(period[key] for key in (*_TIMED, *_hooks(period)))
    return float(max(period["wall"] - timed, 0))
