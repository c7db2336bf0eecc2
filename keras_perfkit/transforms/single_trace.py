"""Spares a step its second trace, which TensorFlow makes if the first one has created variables."""

from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.engine.program import Step, StepTransform
from keras_perfkit.engine.session import Session
from keras_perfkit.internals.keras_models import (
    TRAINABLE_FLAG,
    all_layers,
    compile_arguments,
    compiled_loss,
    compiled_metrics,
    is_stock,
    optimizers_of,
)
from keras_perfkit.internals.tf_functions import plain_variable


class SingleTrace(StepTransform):
    """The variables of layers, optimizers, losses and metrics are made outside the trace."""

    when_left_out = "`single_trace` is left out"
    changes_only_speed = True

    def patch(self, session: Session) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        session.callback(vars(self).pop, "_graph")
        self._is_building = self._has_moved_a_variable = self._has_ops_of_a_build = False
        parts = (compiled_metrics(self.model), compiled_loss(self.model))
        for part in (*optimizers_of(self.model), *parts):
            if part is not None and not part.built:
                is_keras_s = is_stock(type(part).build)
                session.wrap(part, "build", self._outside if is_keras_s else self._build_in_place)
        if not all(each.built for each in all_layers(self.model)):
            session.wrap(keras.Layer, "_maybe_build", self._maybe_build)
        # A tape follows frozen weights too, and traces their gradients only to drop them.
        if _has_one_tape(self.model):
            for weight in self.model.non_trainable_weights:
                if weight.value.trainable:
                    session.set(weight.value, **{TRAINABLE_FLAG: False})

    def __call__(self, step: Step, batch: Any) -> Any:
        outputs = step(batch)
        if self._has_moved_a_variable and self._has_ops_of_a_build:
            # Keras drops those ops with its first trace. A new variable has this one dropped too.
            tf.Variable(0, trainable=False)
        return outputs

    def _maybe_build(self, own: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built:
            return own(layer, *args, **kwargs)
        return self._build_in_place(own, layer, *args, **kwargs)

    def _build_in_place(self, build: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Code of the user's stays in the trace, since outside it an `assign` would take effect."""
        if self._is_building or not self._is_in_the_step:
            return build(*args, **kwargs)
        ops_before, self._is_building = self._graph.num_operations(), True
        try:
            with Session() as session:
                session.wrap(keras.Variable, "_initialize_with_initializer", self._initialize)
                return build(*args, **kwargs)
        finally:
            self._is_building = False
            self._has_ops_of_a_build |= self._graph.num_operations() > ops_before

    def _initialize(self, own: Any, variable: Any, initializer: Any) -> Any:
        if self._is_in_the_step and (tf.executing_eagerly() or _needs_no_graph(initializer)):
            return self._outside(own, variable, initializer)
        return own(variable, initializer)

    def _outside(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_moved_a_variable = True
        with tf.init_scope(), tf.variable_creator_scope(plain_variable):
            return make(*args, **kwargs)

    @property
    def _is_in_the_step(self) -> bool:
        """And so not in another thread, or in a function of the user's."""
        return tf.compat.v1.get_default_graph() is self._graph


def _needs_no_graph(initializer: Any) -> bool:
    """The user's own may call `tf.random`, which gives other numbers outside a graph."""
    return is_stock(initializer) and not any(
        tf.is_symbolic_tensor(each) or isinstance(each, keras.random.SeedGenerator)
        for each in keras.tree.flatten(list(vars(initializer).values()))
    )


def _has_one_tape(model: keras.Model) -> bool:
    """Code of the user's could take a gradient by a frozen weight."""
    layers, losses = all_layers(model), (compile_arguments(model) or {}).get("loss")
    methods = [type(model).train_step, type(model).compute_loss, *(type(x).call for x in layers)]
    functions = [*methods, *(x for x in keras.tree.flatten(losses) if not isinstance(x, str))]
    return all(map(is_stock, functions)) and keras.layers.Lambda not in map(type, layers)
