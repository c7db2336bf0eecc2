"""Tells which callbacks may change what a `fit` learns or keeps, by reading their code."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import keras

from keras_perfkit.auditing.step_rules import names_in
from keras_perfkit.internals.keras_models import is_stock

_STEERING = (
    *("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau"),
    *("SwapEMAWeights", "TerminateOnNaN"),
)
# A callback of the user's whose code has none of these is taken to only watch.
_STEERING_NAMES = {
    *("learning_rate", "lr", "stop_training", "trainable", "compile", "fit", "train_on_batch"),
    *("assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights"),
}


def steering_callbacks(callbacks: list[Any], model: keras.Model) -> tuple[str, ...]:
    """Their classes' names. One also steers if it may write the log that another goes by."""
    metrics = (each for top in model.metrics for each in getattr(top, "metrics", [top]))
    own_logs = {prefix + each.name for each in metrics for prefix in ("", "val_")}
    readers = [each for each in callbacks if _may_go_by_another_log(each, own_logs)]
    return tuple(
        type(each).__name__
        for each in callbacks
        if _steers(each) or (any(r is not each for r in readers) and _may_write_a_log(each))
    )


def _steers(callback: Any) -> bool:
    of_keras = (each.__name__ for each in type(callback).__mro__ if is_stock(each))
    return any(name in _STEERING for name in of_keras) or _has_own_say(callback)


def _has_own_say(callback: Any) -> bool:
    return any(not _STEERING_NAMES.isdisjoint(names_in(code)) for code in _own_code(callback))


def _may_go_by_another_log(callback: Any, own_logs: set[str]) -> bool:
    monitor = getattr(callback, "monitor", None)
    return (isinstance(monitor, str) and monitor not in own_logs) or _has_own_say(callback)


def _may_write_a_log(callback: Any) -> bool:
    return any(
        {"update", "setdefault"} & set(code.co_names)
        or any(each.opname == "STORE_SUBSCR" for each in dis.get_instructions(code))
        for code in _own_code(callback)
    )


def _own_code(callback: Any) -> Iterator[CodeType]:
    members = (
        each for owner in (callback, *type(callback).__mro__) for each in vars(owner).values()
    )
    functions = (each for each in members if inspect.isfunction(each) or inspect.ismethod(each))
    return (each.__code__ for each in functions if not is_stock(each))
