"""Step time over a whole `fit`, in a bounded number of points."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.records.timing import TimelinePoint

MOST_POINTS = 400


@dataclass
class _Stretch:
    """The steady steps of a stretch, and apart from them its warm-up."""

    last_step: int = 0
    executions: int = 0
    steps: int = 0
    seconds: float = 0.0
    warm_up_steps: int = 0
    warm_up_seconds: float = 0.0
    process_bytes: int | None = None

    def absorb(self, later: "_Stretch") -> "_Stretch":
        for name in ("executions", "steps", "seconds", "warm_up_steps", "warm_up_seconds"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.last_step, self.process_bytes = later.last_step, later.process_bytes
        return self


class Timeline(Observer):
    """Joins neighbouring stretches whenever there are too many."""

    job = "Recording step times"
    can_wait = True

    def __init__(self, latest_memory: Callable[[], int | None]) -> None:
        self._latest_memory = latest_memory
        self._steps = 0
        self._executions_a_stretch = 1
        self._stretches = [_Stretch()]

    def execution_ended(self, execution: Execution) -> None:
        stretch = self._stretches[-1]
        self._steps += len(execution.steps)  # Across the calls of a loop too.
        stretch.last_step = self._steps - 1
        stretch.executions += 1
        if execution.is_warm_up:
            stretch.warm_up_steps += len(execution.steps)
            stretch.warm_up_seconds += execution.seconds
        else:
            stretch.steps += len(execution.steps)
            stretch.seconds += execution.seconds
        if stretch.executions == self._executions_a_stretch:
            stretch.process_bytes = self._latest_memory()
            if len(self._stretches) == MOST_POINTS:
                pairs = self._stretches[::2], self._stretches[1::2]
                self._stretches = list(map(_Stretch.absorb, *pairs))
                self._executions_a_stretch *= 2
            self._stretches.append(_Stretch())

    def points(self) -> tuple[TimelinePoint, ...]:
        return tuple(
            TimelinePoint(each.last_step, 1000 * seconds / steps, is_warm_up, each.process_bytes)
            for each in self._stretches
            for steps, seconds, is_warm_up in (
                (each.warm_up_steps, each.warm_up_seconds, True),
                (each.steps, each.seconds, False),
            )
            if steps
        )
