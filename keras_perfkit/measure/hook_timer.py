"""Times each callback's hooks, and validation, without touching the callbacks."""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import keras

from keras_perfkit.engine.callback_needs import defines
from keras_perfkit.engine.run import Run

# Each hook, and the older one that it calls by default.
_TIMED_HOOKS = {
    "on_train_batch_begin": "on_batch_begin",
    "on_train_batch_end": "on_batch_end",
    "on_epoch_begin": "on_epoch_begin",
    "on_epoch_end": "on_epoch_end",
    "on_test_begin": "on_test_begin",
    "on_test_batch_begin": "on_test_batch_begin",
    "on_test_batch_end": "on_test_batch_end",
    "on_test_end": "on_test_end",
}


class HookTimer(keras.callbacks.Callback):
    """Keeps running totals. `seconds` has them by the callback's class and its hook.

    Attributes:
        validations: Those that have ended.
        seconds_after_validation: From its last hook to the epoch's, when its iterator is freed.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        self.validations = self._batches_before = self.batches_of_this_validation = 0
        self.seconds_after_validation = self._validating = self._warming_up = self._first = 0.0
        self._validating_since: float | None = None
        self._validated_at: float | None = None
        self._observers = run.observers
        self._is_warm = run.goes_on and run.model.test_function is not None
        timed = (_Timed(callback, self.seconds) for callback in run.callbacks.callbacks)
        run.session.set(run.callbacks, callbacks=[*timed, self])

    @property
    def validation_seconds(self) -> float:
        return self._validating + (self._running_seconds if self._is_warm else 0.0)

    @property
    def first_validation_seconds(self) -> float:
        return self._first if self.validations else self.validation_seconds

    @property
    def validation_warm_up_seconds(self) -> float:
        return self._warming_up if self._is_warm else self._running_seconds

    @property
    def validation_batches(self) -> int:
        return self._batches_before + self.batches_of_this_validation

    def acts_on_batch(self, batch: int) -> bool:
        """The first call of a validation is its warm-up, however many batches it holds."""
        return False

    def on_test_begin(self, logs: Any = None) -> None:
        self._validating_since = self._time_outside_hooks()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._validating_since is None:
            return  # It came late, on another thread.
        self.batches_of_this_validation = batch + 1
        if not self._is_warm:
            self._is_warm, self._warming_up = True, self._running_seconds
            self._validating_since = self._time_outside_hooks()

    def on_test_end(self, logs: Any = None) -> None:
        self._validating += self._running_seconds
        self.validations += 1
        self._first = self._validating if self.validations == 1 else self._first
        self._batches_before, self.batches_of_this_validation = self.validation_batches, 0
        self._validating_since, self._validated_at = None, self._time_outside_hooks()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._validated_at is not None:
            self.seconds_after_validation += max(self._time_outside_hooks() - self._validated_at, 0)
        self._validated_at = None

    @property
    def _running_seconds(self) -> float:
        since = self._validating_since
        return 0.0 if since is None else max(self._time_outside_hooks() - since, 0)

    def _time_outside_hooks(self) -> float:
        return perf_counter() - sum(self.seconds.values()) - self._observers.seconds


class _Timed:
    def __init__(self, callback: Any, seconds: dict[tuple[str, str], float]) -> None:
        self.__wrapped__ = callback
        for hook, older_hook in _TIMED_HOOKS.items():
            if own := next((name for name in (hook, older_hook) if defines(callback, name)), None):
                key = (type(callback).__name__, own)
                setattr(self, hook, _timing(callback, hook, seconds, key))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _timing(callback: Any, hook: str, seconds: dict[Any, float], key: Any) -> Callable[..., None]:
    fit_thread = threading.get_ident()

    def timed(*args: Any, **kwargs: Any) -> None:
        started_at = perf_counter()
        try:
            getattr(callback, hook)(*args, **kwargs)
        finally:
            # On JAX and PyTorch some hooks run on other threads, where they hold up no step.
            if threading.get_ident() == fit_thread:
                seconds[key] += perf_counter() - started_at

    return timed
