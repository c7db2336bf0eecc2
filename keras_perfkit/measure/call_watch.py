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

_MODES = {"predict": "predict", "evaluate": "test"}
# A call's first batch also waits for its pipeline to start.
_MOST_SECONDS_OF_A_FIRST_FETCH = 0.005


class Inferences(NamedTuple):
    """Calls of `predict` and `evaluate`, and their seconds.

    Attributes:
        tracing: Those of each model's first call.
        running: Those of the other calls' batches.
        starting: Their rest.
    """

    calls: float = 0
    batches: float = 0
    tracing: float = 0.0
    running: float = 0.0
    starting: float = 0.0

    def since(self, earlier: "Inferences") -> "Inferences":
        """A loop that has moved to another thread finds other totals there."""
        return Inferences(*(max(a - b, 0) for a, b in zip(self, earlier, strict=True)))

    def within(self, gap: float) -> dict[str, float]:
        """As totals of a ledger, which add up to the seconds in which these calls were made."""
        seconds = self.tracing + self.running + self.starting
        scale = min(gap / seconds, 1) if seconds else 0
        return {
            "inferences": self.calls,
            "inference batches": self.batches,
            "tracing again": scale * self.tracing,
            "running inferences": scale * self.running,
            "starting inferences": scale * self.starting,
            "between calls": gap - scale * seconds,
        }


class _Calls(threading.local):
    latest_fit = (0, 0.0)
    inferences = Inferences()
    batches, batch_seconds, batch_began_at = 0, 0.0, 0.0


class CallWatch:
    """Keeps some wraps in place until it is freed."""

    def __init__(self, wrappers: dict[tuple[type, str], Wrapper]) -> None:
        session = Session()
        weakref.finalize(self, session.undo).atexit = False
        for (owner, method), wrapper in wrappers.items():
            if hasattr(owner, method):
                session.wrap(owner, method, wrapper)


_calls = _Calls()
_watches: weakref.WeakValueDictionary[str, CallWatch] = weakref.WeakValueDictionary()


def watch_fit() -> CallWatch:
    """It prepares the data and builds the model before it calls any hook."""
    if not (watch := _watches.get("fit")):
        _calls.latest_fit = (0, 0.0)  # Calls have gone unseen since.
        watch = _watches["fit"] = CallWatch({(keras.Model, FIRST_CALL_OF_FIT): _note_fit})
    return watch


def watch_inference() -> CallWatch:
    if not (watch := _watches.get("inference")):
        wrappers: dict[tuple[type, str], Wrapper] = {}
        for method, mode in _MODES.items():
            wrappers[keras.Model, method] = functools.partial(_time_inference, mode)
            wrappers[keras.callbacks.CallbackList, f"on_{mode}_batch_begin"] = _begin_batch
            wrappers[keras.callbacks.CallbackList, f"on_{mode}_batch_end"] = _end_batch
        watch = _watches["inference"] = CallWatch(wrappers)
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


def _time_inference(mode: str, own: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, started_at = inferences_so_far(), perf_counter()
    batches_before, seconds_before = _calls.batches, _calls.batch_seconds
    traces = getattr(model, f"{mode}_function") is None
    try:
        return own(model, *args, **kwargs)
    finally:
        seconds = perf_counter() - started_at
        running = max(_calls.batch_seconds - seconds_before - _MOST_SECONDS_OF_A_FIRST_FETCH, 0)
        this = Inferences(1, _calls.batches - batches_before, 0, running, seconds - running)
        this = Inferences(1, tracing=seconds) if traces else this
        # Set and not added to, so that a call within this one counts once.
        _calls.inferences = Inferences(*(a + b for a, b in zip(before, this, strict=True)))


def _begin_batch(own: Any, /, *args: Any, **kwargs: Any) -> None:
    _calls.batch_began_at = perf_counter()
    own(*args, **kwargs)


def _end_batch(own: Any, /, *args: Any, **kwargs: Any) -> None:
    own(*args, **kwargs)
    if _calls.batch_began_at:
        _calls.batches += 1
        _calls.batch_seconds += perf_counter() - _calls.batch_began_at
