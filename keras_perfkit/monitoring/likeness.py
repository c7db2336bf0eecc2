"""What the folds of a cross-validation have in common, and the trials of a search do not.

These run before any guard, so what cannot be read is like nothing else.
"""

from typing import Any

import keras

from keras_perfkit.data.stages import stages_of
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import sessions_of
from keras_perfkit.internals.keras_loops import array_batch_size
from keras_perfkit.internals.keras_models import all_layers, own_settings
from keras_perfkit.internals.lookup import private


def feed_of(run: Run) -> object:
    """The kinds of its data and callbacks, its batch sizes, and its speed-ups."""
    try:
        return (
            [type(each).__name__ for each in (run.data, *run.plain_callbacks)],
            [(each.kind, each.batch_sizes) for each in stages_of(run.data)],
            array_batch_size(run.epoch_iterator) or repr(getattr(run.data, "batch_size", None)),
            set(sessions_of(run.model)),
        )
    except Exception:
        return object()


def design_of(model: keras.Model) -> object:
    """How it is built and compiled, but for its names and seeds."""
    try:
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        rate = private(optimizer, "_learning_rate")
        return (
            [(each.shape, each.dtype) for each in model.weights],
            list(map(_settings_of, (*all_layers(model), optimizer))),
            float(rate) if isinstance(rate, keras.Variable) else _settings_of(rate),
            (model.jit_compile, model.run_eagerly, model.steps_per_execution, model.compute_dtype),
        )
    except Exception:
        return object()


def _settings_of(part: Any) -> object:
    settings = own_settings(part) | {"name": None, "seed": None}
    activation = getattr(getattr(part, "activation", None), "__name__", None)
    return type(part).__name__, settings, activation
