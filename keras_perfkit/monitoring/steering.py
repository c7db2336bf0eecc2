"""Tells which callbacks may change what a `fit` learns or keeps, by reading their code."""

import dis
import inspect
import itertools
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
    "setattr",
}
_KEEPING_NAMES = {"append", "extend", "add", "update", "setdefault"}
_SHARING = ("STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF")
Names = tuple[str, ...]


def steering_callbacks(callbacks: list[Any], model: keras.Model, loads_in_python: bool) -> Names:
    """Their classes' names. One also steers if another, or the loader, may read what it keeps."""
    metrics = (each for top in model.metrics for each in getattr(top, "metrics", [top]))
    own_logs = {prefix + each.name for each in metrics for prefix in ("", "val_")}
    readers = [each for each in callbacks if _may_go_by_another(each, own_logs)]

    def steers(callback: Any) -> bool:
        codes, has_a_reader = _own_code(callback), any(each is not callback for each in readers)
        return (
            _steers_in_keras(callback)
            or any(map(_has_a_say, codes))
            or (has_a_reader and any(map(_keeps_something, codes)))
            or (loads_in_python and any(map(_may_write_shared_data, codes)))
        )

    return tuple(type(each).__name__ for each in callbacks if steers(each))


def _steers_in_keras(callback: Any) -> bool:
    return any(is_stock(each) and each.__name__ in _STEERING for each in type(callback).__mro__)


def _may_go_by_another(callback: Any, own_logs: set[str]) -> bool:
    monitor, codes = getattr(callback, "monitor", None), _own_code(callback)
    has_a_schedule = bool(codes) and _steers_in_keras(callback)
    reads_another_log = isinstance(monitor, str) and monitor not in own_logs
    return reads_another_log or has_a_schedule or any(map(_has_a_say, codes))


def _has_a_say(code: CodeType) -> bool:
    """It names what steers, or sets an attribute of something other than its callback."""
    owners = (before.argval for before, each in _pairs(code) if each.opname == "STORE_ATTR")
    # Newer Pythons load two names in one instruction, and `+=` swaps before it stores.
    names = (each[-1] if isinstance(each, tuple) else each for each in owners)
    sets_anothers = any(isinstance(name, str) and name != "self" for name in names)
    return sets_anothers or not _STEERING_NAMES.isdisjoint(names_in(code))


def _keeps_something(code: CodeType) -> bool:
    stores = any(each.opname in (*_SHARING, "STORE_ATTR") for _, each in _pairs(code))
    return stores or not _KEEPING_NAMES.isdisjoint(names_in(code))


def _may_write_shared_data(code: CodeType) -> bool:
    """An item with a fixed name is taken for a log."""
    return any(
        not (before.opname == "LOAD_CONST" and isinstance(before.argval, str))
        for before, each in _pairs(code)
        if each.opname in _SHARING and each.argval not in code.co_cellvars
    )


def _pairs(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return itertools.pairwise(dis.get_instructions(code))


def _own_code(callback: Any) -> list[CodeType]:
    """Of its methods, and of the functions that it holds. What `__init__` does is done."""
    owners = (callback, *type(callback).__mro__)
    members = (each for owner in owners for name, each in vars(owner).items() if name != "__init__")
    functions = (each for each in members if inspect.isfunction(each) or inspect.ismethod(each))
    return [each.__code__ for each in functions if not is_stock(each)]
