"""What a measuring tool is told about a `fit`."""

from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple

from keras_perfkit.messages.notices import describe, warn

Logs = dict[str, Any]

# A step leaves the caches cold, so observers take a fraction of the time for several in a row.
_LONGEST_WAIT_SECONDS = 0.05


def holds_multiple(steps: range, period: int) -> bool:
    return -steps.start % period < len(steps)


class Execution(NamedTuple):
    """One call of the train function: one step, or several.

    Attributes:
        steps: The steps that it ran, counted from 0 across the epochs of the `fit`.
        samples: How many samples they held.
        seconds: Time since the previous execution ended, or the epoch began. It covers fetching
            and other callbacks' batch hooks, but not the observers' own work, nor the pause in
            which the last epoch's iterator is freed.
        is_warm_up: Whether it was the first of the `fit`, or had to trace or compile.
        call_seconds: The part of `seconds` inside the train function.
        fetch_seconds: The part of that spent fetching; None if it happened inside the graph.
        batch: Its batch, if it was warm-up and had one that passed through Python.
    """

    steps: range
    samples: int
    seconds: float
    is_warm_up: bool
    call_seconds: float = 0.0
    fetch_seconds: float | None = None
    batch: Any = None


class Observer:
    """Follows one `fit`. An error in a method warns and retires that observer."""

    # How that warning names it.
    job: str
    # Whether it may miss `execution_begins` for now, and hear of steady executions a moment late.
    can_wait = False

    def epoch_begins(self, epoch: int) -> None:
        pass

    def execution_begins(self, possible_steps: range) -> None:
        """The execution may run fewer steps, or none: then `execution_ended` does not follow."""

    def execution_ended(self, execution: Execution) -> None:
        pass

    def validation_begins(self) -> None:
        pass

    def validation_goes_on(self) -> None:
        """Before each of its calls."""

    def epoch_logs(self) -> dict[str, float]:
        """Values to add to the logs of the epoch that is ending."""
        return {}

    def release_profiler(self, event: str | None) -> None:
        """A custom loop has stopped, and may never go on."""

    def fit_ended(self, error: BaseException | None) -> None:
        """Called exactly once, also after a crash and on a retired observer."""

    def fit_returns(self) -> None:
        """After `fit_ended`, and after the callbacks' `on_train_end` if that is called."""


_EVENTS = tuple(name for name, value in vars(Observer).items() if isinstance(value, FunctionType))


class Observers:
    """Passes on each event, and retires an observer that fails.

    Attributes:
        seconds: What they took.
        can_wait: Whether all that follow executions could, when they last heard of one.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.follow_executions = self.can_wait = False
        self._waiting: list[Execution] = []
        self._seconds_waited = 0.0
        self._following: dict[str, list[Observer]] = {event: [] for event in _EVENTS}
        self._retired: set[Observer] = set()

    def add(self, observer: Observer) -> None:
        self._catch_up()
        for event, followers in self._following.items():
            if getattr(type(observer), event) is not getattr(Observer, event):
                followers.append(observer)
                self.follow_executions |= event.startswith("execution_")

    def notify(self, event: str, *args: Any) -> list[Any]:
        self._catch_up()
        return self._tell(event, *args)

    def end_execution(self, execution: Execution) -> None:
        """It is passed on before any other event, and within a moment if more follow."""
        if execution.is_warm_up or not self.can_wait:
            self.notify("execution_ended", execution)
        else:
            self._waiting.append(execution)
            self._seconds_waited += execution.seconds
            if self._seconds_waited < _LONGEST_WAIT_SECONDS:
                return
            self._catch_up()
        followers = (*self._following["execution_begins"], *self._following["execution_ended"])
        self.can_wait = all(each.can_wait for each in followers)

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._seconds_waited, self.can_wait = 0.0, False
        for execution in waiting:
            self._tell("execution_ended", execution)

    def _tell(self, event: str, *args: Any) -> list[Any]:
        started_at, answers = perf_counter(), []
        for observer in self._following[event]:
            is_retired = observer in self._retired
            if is_retired and event not in ("fit_ended", "fit_returns"):
                continue
            try:
                answers.append(getattr(observer, event)(*args))
            except Exception as error:
                if not is_retired:
                    self._retired.add(observer)
                    warn(f"{observer.job} stopped ({describe(error)}). Training is unharmed.")
        self.seconds += perf_counter() - started_at
        return answers
