"""Whatever the first step builds, `single_trace` gives Keras's weights."""

import keras
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from support import arrays, assert_same_weights, fit, our_warnings

import keras_perfkit as kp


class Gain(layers.Layer):
    def __init__(self, make_initializer=lambda: "random_normal", assigns=False):
        super().__init__()
        self.make_initializer, self.assigns = make_initializer, assigns

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer=self.make_initializer())
        if self.assigns:
            self.gain.assign(self.gain + 1)

    def call(self, inputs):
        return inputs * self.gain


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.parts = [layer, layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)]

    def call(self, inputs, training=None):
        for part in self.parts:
            inputs = part(inputs)
        return inputs


class WithItsOwnBuild(Subclassed):
    def build(self, shape):
        self.parts.insert(0, layers.Dense(3))


def sequential(layer):
    return keras.Sequential([layer, layers.Dense(1)])


class Anchored(keras.optimizers.SGD):
    assigns = False

    def build(self, variables):
        super().build(variables)
        self.anchors = [self.add_variable_from_reference(each, "anchor") for each in variables]
        for anchor, variable in zip(self.anchors, variables * self.assigns, strict=False):
            anchor.assign(variable)

    def update_step(self, gradient, variable, learning_rate):
        pull = variable - self.anchors[self._get_variable_index(variable)]
        super().update_step(gradient + pull, variable, learning_rate)


class AnchoredAtTheStart(Anchored):
    assigns = True


def extra_traces(make, optimizer=keras.optimizers.SGD, apply=kp.speedups.apply, warns=False):
    """Those after the first, without and with the speed-up."""
    traces, models = [], []
    batches = tf.data.Dataset.from_tensor_slices(arrays()).batch(4, drop_remainder=True)

    def loss(labels, outputs):
        traces[-1] += tf.inside_function() and not in_symbolic_scope()
        return keras.losses.mean_squared_error(labels, outputs)

    for change in (lambda model, _: model, apply):
        keras.utils.set_random_seed(0)
        traces.append(-1)
        models.append(model := make())
        model.compile(optimizer(0.01), loss)
        with our_warnings() as warnings:
            fit(change(model, "single_trace"), batches, epochs=2)
    assert bool(warnings) == warns
    assert_same_weights(*models)
    return traces


@pytest.mark.parametrize("kind", [sequential, Subclassed, WithItsOwnBuild])
@pytest.mark.parametrize("make_layer", [lambda: layers.Dense(4), Gain])
def test_a_model_that_its_first_step_builds_is_traced_once(kind, make_layer):
    assert extra_traces(lambda: kind(make_layer())) == [1, 0]


@pytest.mark.parametrize("kind", [sequential, Subclassed])
def test_accelerate_does_so_too(kind):
    def accelerate(model, _):
        return kp.accelerate(model, verbose=False)

    assert extra_traces(lambda: kind(Gain()), apply=accelerate) == [1, 0]


def test_an_optimizer_of_the_user_s_is_traced_once():
    assert extra_traces(lambda: sequential(Gain()), Anchored) == [1, 0]


def test_what_keras_drops_of_a_build_does_not_run_in_each_step():
    assert extra_traces(lambda: sequential(Gain(assigns=True))) == [1, 1]
    assert extra_traces(lambda: sequential(Gain()), AnchoredAtTheStart) == [1, 1]


def test_an_initializer_that_needs_the_graph_stays_in_it():
    def of_a_tensor():
        return keras.initializers.Constant(tf.range(3.0))

    assert extra_traces(lambda: sequential(Gain(of_a_tensor))) == [1, 1]
    assert extra_traces(lambda: sequential(Gain(tf.random_normal_initializer)), warns=True)[1] > 0
