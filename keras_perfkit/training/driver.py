"""What `FitRun` needs of a backend's train function: to call it, and to learn what it ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from keras_perfkit import _compat
from keras_perfkit.records.workers import Worker
from keras_perfkit.training.batches import batch_size_in


class Counted(NamedTuple):
    """One call of the train function.

    Attributes:
        output: What it returned.
        input_seconds: The wait for its batches; None if no clock can tell that from the step.
        batch: One of them, if they passed through Python.
    """

    output: Any
    steps: int
    samples: int
    input_seconds: float | None = None
    batch: Any = None


def samples_in(batches: list[Any]) -> int:
    return sum(batch_size_in(batch) or 1 for batch in batches)


class Driver:
    """Its methods take the arguments that `fit` gives the train function."""

    worker: Worker | None = None
    # The part of `input_seconds` that `fit` spent before it made the call.
    seconds_fetched_ahead = 0.0
    # What `fit` has spent so far on freeing the iterators of past epochs.
    seconds_paused = 0.0

    def __init__(self, fit: _compat.RunningFit) -> None:
        self.model = fit.model
        self.metrics_every_n_steps: int | None = None
        # What to call before and after the callbacks' hooks of these names.
        self.before: dict[str, Callable[..., None]] = {}
        self.after: dict[str, Callable[..., None]] = {}

    @contextmanager
    def computing_metrics_every(self, steps: int) -> Iterator[None]:
        self.metrics_every_n_steps = steps
        yield

    def prepare(self, first_step: int, is_new_epoch: bool, *arguments: Any) -> int:
        """Returns the most steps that the call can run."""
        return int(self.model.steps_per_execution)

    def run(self, *arguments: Any) -> Counted:
        raise NotImplementedError

    def compiled_unseen(self, counted: Counted) -> bool:
        """Whether the call compiled in a way that the backend does not count."""
        return False

    def close(self) -> None:
        """The `fit` is over."""
