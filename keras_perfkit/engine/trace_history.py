"""Which traces plain Keras would have of a step by now, and the model that each of them saw.

A trace fixes `trainable` and the other Python attributes of the layers, until the next `compile`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.engine.session import Session
from keras_perfkit.internals.keras_models import all_layers, own_settings
from keras_perfkit.internals.tf_data import is_none_spec

Settings = list[tuple[Any, dict[str, Any]]]


class TraceHistory:
    def __init__(self) -> None:
        # Relaxes shapes as Keras's step does, at no cost of tracing.
        self._twin = tf.function(lambda batch: None, reduce_retracing=True, autograph=False)
        self._settings: dict[str, Settings] = {}

    def spec_for(self, spec: Any) -> Any:
        """The first shape has a trace of its own, and later ones share relaxed traces."""
        return argument_of(self._twin.get_concrete_function(spec))

    @contextmanager
    def as_first_traced(self, model: keras.Model, spec: Any) -> Iterator[None]:
        """Gives the model the settings that it had when this was first entered for `spec`."""
        with Session() as session:
            for owner, changed in _changes_since(self._settings.get(repr(spec), [])):
                session.set(owner, **changed)
            yield
        if repr(spec) not in self._settings:
            self._settings[repr(spec)] = _settings_of(model)

    def is_outdated(self) -> bool:
        return any(map(_changes_since, self._settings.values()))


def _settings_of(model: keras.Model) -> Settings:
    compiled = keras.tree.flatten([vars(model).get(name) for name in ("loss", "optimizer")])
    owners = (*all_layers(model), *model.weights, *compiled)
    return [(owner, own_settings(owner)) for owner in owners if hasattr(owner, "__dict__")]


def _changes_since(settings: Settings) -> Settings:
    changes = (
        (owner, {name: old for name, old in then.items() if not _holds(owner, name, old)})
        for owner, then in settings
    )
    return [(owner, changed) for owner, changed in changes if changed]


def _holds(owner: Any, name: str, old: Any) -> bool:
    now = getattr(owner, name, None)
    return now is old or (isinstance(now, type(old)) and now == old)


def spec_of(batch: Any) -> Any:
    """Also of a spec. Keras's adapters pass a None in a batch as an empty optional."""

    def of_leaf(leaf: Any) -> Any:
        is_spec = leaf is None or isinstance(leaf, tf.TypeSpec)
        spec = leaf if is_spec else tf.type_spec_from_value(leaf)
        if isinstance(spec, tf.TensorSpec):
            return tf.TensorSpec(spec.shape, spec.dtype)
        return None if isinstance(spec, tf.OptionalSpec) or is_none_spec(spec) else spec

    return tf.nest.map_structure(of_leaf, batch)


def argument_of(trace: Any) -> Any:
    return spec_of(trace.structured_input_signature[0][0])
