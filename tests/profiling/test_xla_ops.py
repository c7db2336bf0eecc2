"""XLA makes ops that have no scope. `test_other_backends.py` runs this on JAX too.

Each op is counted once a step, whatever its time, so that noise can fail nothing.
"""

from collections import Counter

import keras
import numpy as np
import pytest
from keras import layers

import keras_perfkit as kp
from keras_perfkit.profiling.reading import analysis
from keras_perfkit.profiling.reading.scopes import Attribution

only_on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="it is about JAX")


@pytest.fixture
def places(monkeypatch, tmp_path):
    """Trains a model, and counts the ops of one step by their type, phase and layer."""
    traced, costs = [], analysis._Costs
    monkeypatch.setattr(analysis, "_Costs", lambda *args: traced.append(args) or costs(*args))

    def places(model, optimizer="adam", **options):
        model.compile(optimizer, "mse", jit_compile=True, **options)
        x, y = (np.ones((96, *each[1:])) for each in (model.input_shape, model.output_shape))
        steps = model.steps_per_execution
        profiler = kp.callbacks.WindowedProfiler(tmp_path, 2 * steps, steps)
        model.fit(x.astype(model.inputs[0].dtype), y, 8, callbacks=[profiler], verbose=0)
        ((work, _, outline),) = traced
        attribution = Attribution(set(work.ops), outline)
        return Counter((op.type, *place) for op in work.ops for place in attribution.places(op))

    return places


def of_type(found, pattern):
    return {place[1:] for place in found if pattern in place[0].lower()}


def in_phase(found, phase):
    return {kind for kind, each, _ in found if each == phase}


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_convolution_and_its_gradients_go_to_its_layer(data_format, places):
    options = {"use_bias": False, "data_format": data_format}
    axis = -1 if data_format == "channels_last" else 1
    stack = [
        keras.Input((16, 16, 16)),
        layers.Conv2D(24, 3, name="first", **options),
        layers.BatchNormalization(axis),
        layers.ReLU(),
        layers.Conv2D(32, 3, name="second", **options),
        layers.BatchNormalization(axis),
        layers.Flatten(),
    ]
    found = places(keras.Sequential(stack))
    convolutions = [place[1:] for place in found.elements() if place[0].lower().startswith("conv")]
    expected = {(phase, name) for phase in ("forward", "backward") for name in ("first", "second")}
    assert set(convolutions) == expected
    assert convolutions.count(("backward", "second")) >= 2


def test_the_gradient_of_pooling_goes_to_its_layer(places):
    stack = [layers.Conv2D(8, 3), layers.MaxPooling2D(name="pool"), layers.Flatten()]
    found = places(keras.Sequential([keras.Input((16, 16, 3)), *stack]))
    assert of_type(found, "iota") == {("backward", "pool")}
    assert ("backward", "pool") in of_type(found, "reduce-window")
    assert in_phase(found, "unattributed") <= {"copy"}


@only_on_jax
@pytest.mark.parametrize("per_call", [1, 2])
def test_clearing_a_whole_tables_gradient_is_the_optimizers(per_call, places):
    stack = [layers.Embedding(5000, 32, name="table"), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    found = places(model, steps_per_execution=per_call)
    assert ("optimizer", None) in of_type(found, "broadcast")
    assert ("backward", "table") not in of_type(found, "broadcast")
    assert of_type(found, "scatter") == {("backward", "table")}


@only_on_jax
@pytest.mark.parametrize("regularizer", [None, "l2"])
def test_all_of_a_metric_is_the_metrics(regularizer, places):
    head = layers.Dense(20, "sigmoid", kernel_regularizer=regularizer)
    metric = keras.metrics.AUC(2000, multi_label=True, num_labels=20)
    found = places(keras.Sequential([keras.Input((4,)), head]), metrics=[metric])
    assert found["reduce-window", "metrics", None] >= 2
    assert of_type(found, "scatter") == {("metrics", None)}
    assert in_phase(found, "unattributed") <= {"copy"}


@only_on_jax
def test_an_op_between_layers_is_the_models(places):
    inputs = keras.Input((64, 64))
    hidden = layers.Dense(64, name="dense")(inputs)
    found = places(keras.Model(inputs, keras.ops.matmul(hidden, inputs), name="net"))
    expected = {(phase, name) for phase in ("forward", "backward") for name in ("dense", "net")}
    assert of_type(found, "dot") == expected


@only_on_jax
def test_a_loop_that_is_one_kernel_is_its_layers(places):
    found = places(keras.Sequential([keras.Input((50, 1)), layers.SimpleRNN(1, name="rnn")]))
    assert of_type(found, "while") == {("forward", "rnn"), ("backward", "rnn")}
