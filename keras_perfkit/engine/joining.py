"""Gives a callback the `Run` of its `fit`, also where no session has wrapped that `fit`.

In `model.fit(callbacks=[PerfMonitor(...)])`, Python looks up `fit` before it makes the callback.
Short of patching Keras on import, nothing of ours can stand round that call. So we take its parts
from Keras's frame, and watch its hooks and steps for the error that would end it.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_perfkit import backends
from keras_perfkit.engine.following import followed_fit
from keras_perfkit.engine.run import Run
from keras_perfkit.internals.keras_loops import FitLocals, fits_in_this_thread, validation_iterator
from keras_perfkit.messages.checks import runs_on_tensorflow

_HOOKS = ("epoch", "train_batch", "test", "test_batch")


class FitAbandonedError(Exception):
    """Stands for an error that ended `fit` where no hook could see it."""


class _JoinedRun(Run):
    def __init__(self, fit: FitLocals) -> None:
        super().__init__(fit.model, "train", fit.data, fit.epoch_iterator, fit.callbacks)
        self.thread = threading.current_thread()
        self._end_of_data = backends.current().end_of_data
        _joined.append(self)
        self.session.callback(_joined.remove, self)
        self._intercept_calls()
        guard_next_test = self.session.wrap_on_demand(fit.model, "test_function", self._guard)
        self.after_hook("on_test_batch_begin", guard_next_test)
        for hook in (f"on_{name}_{side}" for name in _HOOKS for side in ("begin", "end")):
            self.session.wrap(fit.callbacks, hook, self._guard)
        # PyTorch's `fit` fetches between the hooks, but inside this context.
        self.session.wrap(fit.epoch_iterator, "catch_stop_iteration", self._guard_fetching)
        if not runs_on_tensorflow():
            self._guarded_validation = None
            self.before_hook("on_test_begin", self._guard_validation)

    def _guard_validation(self) -> None:
        data = validation_iterator(self.model)
        if data is not None and data is not self._guarded_validation:
            self._guarded_validation = data
            self.session.wrap(data, "catch_stop_iteration", self._guard_fetching)

    @contextmanager
    def _guard_fetching(self, own: Any) -> Iterator[None]:
        try:
            with own():
                yield
        except BaseException as error:
            self.end(error)
            raise

    def _call(self, function: Any, *arguments: Any) -> Any:
        return self._guard(super()._call, function, *arguments)

    def _guard(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except self._end_of_data:
            raise
        except BaseException as error:
            self.end(error)
            raise

    def abandon(self) -> None:
        self.end(FitAbandonedError("`fit` was left early, outside its steps and callbacks"))


_joined: list[_JoinedRun] = []


def fit_of(model: keras.Model) -> Run | None:
    """The `fit` of `model` that is calling us; None if there is none."""
    if _joined:
        _end_abandoned_runs()
    if run := followed_fit(model):
        return run
    fit = next((each for each in fits_in_this_thread() if each.model is model), None)
    joined = (run for run in _joined if fit and run.epoch_iterator is fit.epoch_iterator)
    return fit and (next(joined, None) or _JoinedRun(fit))


def check_not_fitting(model: keras.Model, name: str) -> None:
    if any(each.model is model for each in fits_in_this_thread()):
        raise RuntimeError(f"Call {name} before `fit`, not from one of its callbacks.")


def _end_abandoned_runs() -> None:
    alive = [fit.epoch_iterator for fit in fits_in_this_thread()]
    for run in list(_joined):
        is_elsewhere = run.thread is not threading.current_thread() and run.thread.is_alive()
        if not is_elsewhere and run.epoch_iterator not in alive:
            run.abandon()


@atexit.register
def _end_open_runs() -> None:
    for run in list(_joined):
        run.abandon()
