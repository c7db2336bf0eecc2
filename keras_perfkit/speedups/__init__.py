"""The speed-ups, one in each file. The verdict, the tuner and the docs read `catalog`."""

import functools
import importlib
from typing import Any, TypeVar

import keras

from keras_perfkit.engine.joining import check_not_fitting
from keras_perfkit.engine.session import sessions_of
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.loading.speedup_ids import ON_EVERY_BACKEND, speedup_ids
from keras_perfkit.messages.checks import (
    check_choice,
    check_model,
    check_tensorflow,
    runs_on_tensorflow,
)

__all__ = ["apply", "undo"]

# The name of the session that `kp.accelerate` opens.
ACCELERATE = "accelerate"

ModelT = TypeVar("ModelT", bound=keras.Model)


def apply(model: ModelT, speedup: str, setting: Any = None) -> ModelT:
    """Puts one speed-up in force on a model. It is not saved with the model.

    Args:
        model: A compiled Keras model.
        speedup: Its id, such as "optimizer_kernel".
        setting: What it takes, such as the steps of "fuse_steps". None is its default.

    Returns:
        `model`, changed in place.
    """
    if check_choice("speedup", speedup, speedup_ids()) not in catalog():
        check_tensorflow(f"`{speedup}`")
    chosen = catalog()[speedup]
    chosen.use(model, chosen.default if setting is None else setting)
    return model


def undo(model: ModelT, speedup: str | None = None) -> ModelT:
    """Takes a speed-up off a model, which keeps what it has learnt.

    Args:
        model: A Keras model.
        speedup: Its id. None takes off all of them, and `kp.accelerate` too.

    Returns:
        `model`, changed in place.
    """
    check_model(model, "`undo`")
    check_not_fitting(model, "`undo`")
    ids = (*speedup_ids(), ACCELERATE)
    if speedup is not None:
        ids = (check_choice("speedup", speedup, speedup_ids()),)
        if accelerated := sessions_of(model).get(ACCELERATE):
            accelerated.setting.skip |= {speedup}
    for name, session in reversed(sessions_of(model).items()):
        if name in ids:
            session.undo()
    return model


@functools.cache
def catalog() -> dict[str, Speedup]:
    """Those that work on this backend, sorted by id."""
    ids = speedup_ids() if runs_on_tensorflow() else ON_EVERY_BACKEND
    return {each.id: each for name in ids for each in _speedups_in(f"{__name__}.{name}")}


def settings_in_force(model: keras.Model) -> dict[str, Any]:
    return {name: each.setting for name, each in sessions_of(model).items() if name in catalog()}


def _speedups_in(module: str) -> list[Speedup]:
    names = vars(importlib.import_module(module)).values()
    classes = (each for each in names if isinstance(each, type) and each.__module__ == module)
    return [each() for each in classes if issubclass(each, Speedup)]


def __dir__() -> list[str]:
    return __all__
