"""Follows memory through one `fit`, or a loop of them."""

from collections import deque
from dataclasses import replace
from functools import cached_property
from time import perf_counter

from keras_perfkit import backends
from keras_perfkit.engine.observer import Execution, Observer, holds_multiple
from keras_perfkit.memory.growth import GrowthDetector, growth_message, growth_of_loop
from keras_perfkit.memory.log_files import MemoryFiles
from keras_perfkit.memory.probe import MemoryProbe
from keras_perfkit.messages.notices import format_bytes, warn
from keras_perfkit.records.memory import MemoryGrowth, MemoryRecord
from keras_perfkit.system.files import RunFolder, write_atomically
from keras_perfkit.system.host_memory import mapped_file_bytes

_RECORDS_KEPT = 10_000
_MEBIBYTE = 2**20
_OUT_OF_MEMORY_ADVICE = """\
What to try:
- A smaller batch. The optimizer's `gradient_accumulation_steps` keeps the effective size.
- Mixed precision: `keras.mixed_precision.set_global_policy("mixed_float16")`.
- Smaller `shuffle` and `prefetch` buffers, and `cache` to a file instead of memory.
- If the readings rise, look for tensors that a callback or a generator keeps."""


class MemoryWatcher(Observer):
    """Reads memory after each execution that holds a multiple of `every_n_steps`.

    Args:
        folder: Where the files go.
        every_n_steps: The distance between readings.
        time_budget: Skip readings that would take more than this share of the run's time.
    """

    job = "Logging memory"

    def __init__(self, folder: RunFolder, every_n_steps: int, time_budget: float = 1.0) -> None:
        self.records: deque[MemoryRecord] = deque(maxlen=_RECORDS_KEPT)
        self.final_record: MemoryRecord | None = None
        self.growth: MemoryGrowth | None = None
        self._folder = folder
        self._every_n_steps = every_n_steps
        self._time_budget = time_budget
        self.can_wait = time_budget < 1  # Its readings keep to no step then.
        self._files = MemoryFiles(folder)
        self._by_step, self._by_epoch = GrowthDetector(), GrowthDetector("epoch")
        self._loop = growth_of_loop(str(folder.path.parent))
        self._step = self._epoch = self._epochs_of_the_call = self._steps_before_the_call = 0
        self._started_at: float | None = None
        self._resting_until = 0.0

    @cached_property
    def _probe(self) -> MemoryProbe:
        # Made on first use, inside the run's guard, where a failure cannot stop training.
        probe = MemoryProbe(self._started_at)
        self._started_at = probe.started_at
        return probe

    @property
    def _steps_of_the_call(self) -> int:
        return self._step + 1 - self._steps_before_the_call

    def epoch_begins(self, epoch: int) -> None:
        self._epoch, self.final_record = epoch, None
        self._epochs_of_the_call += 1

    def execution_ended(self, execution: Execution) -> None:
        first = self._steps_before_the_call + execution.steps.start
        self._step = first + len(execution.steps) - 1
        if not holds_multiple(range(first, self._step + 1), self._every_n_steps):
            return
        started_at = perf_counter()
        if started_at < self._resting_until:
            return
        self._note(self._by_step.add(_without_files(self._log_reading())))
        if len(self.records) > 1:  # The first reading also pays for setting up.
            self._resting_until = started_at + (perf_counter() - started_at) / self._time_budget

    def epoch_logs(self) -> dict[str, float]:
        record = self._probe.read(self._step, self._epoch)
        own = _without_files(record)
        if self._epochs_of_the_call > 1:
            self._note(self._by_epoch.add(own))
        self._note(self._loop.add_epoch(own, self._steps_of_the_call))
        return {
            name.replace("_bytes", "_mib"): value / _MEBIBYTE if "_bytes" in name else value
            for name, value in record.columns().items()
            if value is not None and _belongs_in_epoch_logs(name)
        }

    def fit_ended(self, error: BaseException | None) -> None:
        try:
            self.final_record = self._probe.read(self._step, self._epoch)
            self._end_call(_without_files(self.final_record))
            if backends.current().is_out_of_memory(error):
                self._log_reading()
                self._leave_advice()
        finally:
            self._files.close()
            self._probe.close()
            del self._probe

    def _end_call(self, record: MemoryRecord) -> None:
        self._note(self._loop.add_call(record, self._steps_of_the_call))
        self.growth = self.growth or self._loop.growth
        self._steps_before_the_call, self._epochs_of_the_call = self._step + 1, 0
        self._by_epoch = GrowthDetector("epoch")

    def _note(self, growth: MemoryGrowth | None) -> None:
        if growth and not self.growth:
            is_news = self._loop.growth is None
            self.growth = self._loop.growth = growth
            if is_news:
                warn(growth_message(growth))

    def _log_reading(self) -> MemoryRecord:
        record = self._probe.read(self._step, self._epoch)
        self.records.append(record)
        self._files.write(record)
        return record

    def _leave_advice(self) -> None:
        readings = [f"- step {each.step}: {_describe(each)}" for each in list(self.records)[-5:]]
        heading = "Training ran out of memory. Last readings:"
        message = "\n".join([heading, *readings, _OUT_OF_MEMORY_ADVICE])
        with self._folder.writing():
            write_atomically(self._folder.path / "out_of_memory.txt", f"{message}\n".encode())
        warn(message)


def _without_files(latest: MemoryRecord) -> MemoryRecord:
    """The pages of a memory map count as resident, but the system can take them back."""
    return replace(latest, process_bytes=latest.process_bytes - mapped_file_bytes())


def _belongs_in_epoch_logs(column: str) -> bool:
    """Only the few that fit on a progress bar; the files have them all."""
    if column.startswith("gpu"):
        return column.partition("_")[2] in ("utilization_percent", "memory_used_bytes")
    return column.startswith("process") or "peak" in column


def _describe(record: MemoryRecord) -> str:
    amounts = {
        "process": record.process_bytes,
        "peak": record.process_peak_bytes,
        "left on the host": record.bytes_until_limit,
        **{f"the allocator's peak on {each.device}": each.peak_bytes for each in record.allocators},
        **{f"free on GPU {gpu.index}": gpu.memory_free_bytes for gpu in record.gpus},
    }
    return ", ".join(
        f"{name} {format_bytes(amount)}" for name, amount in amounts.items() if amount is not None
    )
