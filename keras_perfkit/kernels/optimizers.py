"""One kernel for each variable, in place of the 10 to 20 ops that Keras's optimizers take.

Clipping, weight decay and EMA come before and after `update_step`, and stay Keras's.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, RMSprop

from keras_perfkit.internals.keras_models import optimizers_of, slot_of
from keras_perfkit.internals.tf_runtime import anonymous_resource_name, op_determinism_is_enabled
from keras_perfkit.kernels.kernel import Kernel, padded_to, power_of_two_from
from keras_perfkit.system.gpus import visible_gpus

# What one compiled pass over a table saves of Keras's, and what compiling it costs.
_SECONDS_SAVED_ON_A_WEIGHT, _SECONDS_TO_COMPILE = 2.5e-9, 0.3
_FEWEST_SLICES = 256

# Adam's scalars, for as long as one `apply` runs. A graph cannot read those of its branches.
_scalars_by_graph: ContextVar[dict[Any, dict[str, Any]]] = ContextVar("scalars")


class OptimizerKernel(Kernel):
    when_left_out = "The optimizer's kernel is left out"
    serves_inference = False

    def stand_in(self) -> None:
        for optimizer in suitable_optimizers(self.model):
            self.replace(optimizer, "update_step", functools.partial(self._update, optimizer))
            self._session.wrap(optimizer, "apply", _sharing_scalars)

    def _update(self, optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> Any:
        if variable.dtype != tf.float32 or gradient.dtype != tf.float32:
            return None
        rate = tf.cast(learning_rate, tf.float32)
        if isinstance(gradient, tf.IndexedSlices) and not isinstance(optimizer, SGD):
            return self._update_rows(optimizer, gradient, variable, rate)
        # XLA fuses Keras's ops by itself. Plain SGD scatters, which is less work still.
        if self.is_in_xla or (isinstance(gradient, tf.IndexedSlices) and not optimizer.momentum):
            return None
        _DENSE_UPDATES[type(optimizer)](optimizer, tf.convert_to_tensor(gradient), variable, rate)
        return True

    def _update_rows(self, optimizer: Any, gradient: Any, variable: Any, rate: Any) -> Any:
        """Keras squares each slice of a repeated index before it adds them up."""
        if op_determinism_is_enabled() and visible_gpus():
            return None  # A GPU's deterministic scatter is slow.
        rows, slices = gradient.indices, gradient.values
        if isinstance(optimizer, RMSprop):
            if optimizer.momentum or optimizer.centered:
                return None
            _rmsprop_on_rows(optimizer, rows, slices, variable, rate)
            return True
        update = functools.partial(_adam_on_rows, optimizer, variable)
        saved = _SECONDS_SAVED_ON_A_WEIGHT * variable.shape.num_elements()
        if not self.is_in_xla and self.may_compile and self.pays(saved, _SECONDS_TO_COMPILE):
            count = power_of_two_from(tf.size(rows), _FEWEST_SLICES)
            rows, slices = padded_to(rows, count), padded_to(slices, count)
            update = tf.function(update, jit_compile=True, autograph=False)
        scalars = _scalars_of(optimizer)
        rate *= tf.sqrt(1 - scalars["beta2_power"])
        update(rows, slices, rate / (1 - scalars["beta1_power"]))
        return True


def suitable_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """A subclass may compute anything."""
    held = (getattr(each, "inner_optimizer", each) for each in optimizers_of(model))
    stock = (each for each in held if type(each) in _DENSE_UPDATES)
    return [each for each in stock if not getattr(each, "amsgrad", False)]


def _sharing_scalars(apply: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _scalars_by_graph.set({})
    try:
        return apply(*args, **kwargs)
    finally:
        _scalars_by_graph.reset(token)


def _scalars_of(adam: Any) -> dict[str, Any]:
    """To trace them for each variable would take longer than the rest of its update."""
    known, graph = _scalars_by_graph.get({}), tf.compat.v1.get_default_graph()
    if graph not in known:
        step = tf.cast(adam.iterations + 1, tf.float32)
        betas = _floats(beta1=adam.beta_1, beta2=adam.beta_2)
        powers = {f"{name}_power": beta**step for name, beta in betas.items()}
        known[graph] = betas | powers | _floats(epsilon=adam.epsilon)
    return known[graph]


def _floats(**values: Any) -> dict[str, Any]:
    return {name: tf.cast(value, tf.float32) for name, value in values.items()}


def _adam(adam: Any, gradient: Any, variable: Any, rate: Any) -> None:
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=slot_of(adam, "_momentums", variable).handle,
        v=slot_of(adam, "_velocities", variable).handle,
        lr=rate,
        grad=gradient,
        **_scalars_of(adam),
    )


def _adam_on_rows(adam: Any, variable: Any, rows: Any, slices: Any, rate: Any) -> None:
    """Every row decays and moves, as in Keras, but no dense gradient is made."""

    def averaged(name: str, news: Any, share: Any) -> Any:
        slot = slot_of(adam, name, variable)
        old = slot.read_value()
        new = tf.tensor_scatter_nd_add(old - old * share, rows[:, None], news * share)
        slot.assign(new, read_value=False)
        return new

    mean = averaged("_momentums", slices, 1 - adam.beta_1)
    square = averaged("_velocities", tf.square(slices), 1 - adam.beta_2)
    variable.assign_sub(mean * rate / (tf.sqrt(square) + adam.epsilon), read_value=False)


def _sgd(sgd: Any, gradient: Any, variable: Any, rate: Any) -> None:
    if not sgd.momentum:
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
        return
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=variable.handle,
        accum=slot_of(sgd, "momentums", variable).handle,
        lr=rate,
        grad=gradient,
        use_nesterov=bool(sgd.nesterov),
        **_floats(momentum=sgd.momentum),
    )


def _rmsprop(rmsprop: Any, gradient: Any, variable: Any, rate: Any) -> None:
    if rmsprop.momentum > 0:
        momentum = slot_of(rmsprop, "_momentums", variable).handle
    else:
        # The kernel needs one all the same, and multiplies it by 0. This one ends with the step.
        momentum = tf.raw_ops.VarHandleOp(
            dtype=tf.float32, shape=variable.shape, shared_name=anonymous_resource_name()
        )
        tf.raw_ops.AssignVariableOp(resource=momentum, value=gradient)
    arguments = {
        "var": variable.handle,
        "ms": slot_of(rmsprop, "_velocities", variable).handle,
        "mom": momentum,
        "lr": rate,
        "grad": gradient,
        **_floats(rho=rmsprop.rho, momentum=max(rmsprop.momentum, 0), epsilon=rmsprop.epsilon),
    }
    if rmsprop.centered:
        average = slot_of(rmsprop, "_average_gradients", variable).handle
        tf.raw_ops.ResourceApplyCenteredRMSProp(mg=average, **arguments)
    else:
        tf.raw_ops.ResourceApplyRMSProp(**arguments)


def _rmsprop_on_rows(rmsprop: Any, rows: Any, slices: Any, variable: Any, rate: Any) -> None:
    """Every row's velocity decays, but only those with a gradient move."""
    velocity, places = slot_of(rmsprop, "_velocities", variable), rows[:, None]
    news = (1 - rmsprop.rho) * tf.square(slices)
    square = tf.tensor_scatter_nd_add(rmsprop.rho * velocity, places, news)
    velocity.assign(square, read_value=False)
    steps = rate * slices / tf.sqrt(tf.gather(square, rows) + rmsprop.epsilon)
    variable.scatter_sub(tf.IndexedSlices(steps, rows))


_DENSE_UPDATES: dict[type, Callable[..., None]] = {
    Adam: _adam,
    AdamW: _adam,
    SGD: _sgd,
    RMSprop: _rmsprop,
}
