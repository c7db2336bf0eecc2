"""Notes the calls of Keras's methods that no callback is told of.

The wraps only read a clock. They must be there before the call, since `model.fit` is looked up
before its callbacks are made, so they last for as long as anyone holds their `CallWatch`.
"""

import functools
import threading
import weakref
from time import perf_counter
from typing import Any, NamedTuple

import keras

from keras_perfkit.engine.session import Session, Wrapper
from keras_perfkit.internals.keras_loops import FIRST_CALL_OF_FIT

_FUNCTIONS = {"predict": "predict_function", "evaluate": "test_function"}


class Inferences(NamedTuple):
    """Calls of `predict` and `evaluate`. A model's first traces, so its time is kept apart."""

    calls: int = 0
    seconds: float = 0.0
    first_seconds: float = 0.0


class _Calls(threading.local):
    latest_fit = (0, 0.0)
    inferences = Inferences()


class CallWatch:
    """Keeps some wraps in place until it is freed."""

    def __init__(self, owner: type, wrappers: dict[str, Wrapper]) -> None:
        session = Session()
        weakref.finalize(self, session.undo).atexit = False
        for method in filter(functools.partial(hasattr, owner), wrappers):
            session.wrap(owner, method, wrappers[method])


_calls = _Calls()
_watches: weakref.WeakValueDictionary[str, CallWatch] = weakref.WeakValueDictionary()


def watch_fit() -> CallWatch:
    """It prepares the data and builds the model before it calls any hook."""
    if not (watch := _watches.get("fit")):
        _calls.latest_fit = (0, 0.0)  # Calls have gone unseen since.
        watch = _watches["fit"] = CallWatch(keras.Model, {FIRST_CALL_OF_FIT: _note_fit})
    return watch


def watch_inference() -> CallWatch:
    if not (watch := _watches.get("inference")):
        timers = {name: functools.partial(_time_inference, f) for name, f in _FUNCTIONS.items()}
        watch = _watches["inference"] = CallWatch(keras.Model, dict(timers))
    return watch


def called_at(model: keras.Model) -> float:
    """Of its running `fit`, by `perf_counter`. It is now, if the call was not seen."""
    model_id, seconds = _calls.latest_fit
    return seconds if model_id == id(model) else perf_counter()


def inferences_so_far() -> Inferences:
    """In this thread."""
    return _calls.inferences


def _note_fit(own: Any, model: keras.Model, method_name: str | None = None) -> Any:
    if method_name == "fit":
        _calls.latest_fit = (id(model), perf_counter())
    return own(model, method_name)


def _time_inference(function: str, own: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Set and not added to, so that a call within this one counts once.
    (calls, later, first), started_at = inferences_so_far(), perf_counter()
    is_first = getattr(model, function) is None
    try:
        return own(model, *args, **kwargs)
    finally:
        seconds = perf_counter() - started_at
        first, later = (first + seconds, later) if is_first else (first, later + seconds)
        _calls.inferences = Inferences(calls + 1, later, first)
