"""Models with a frozen part, and cases that hold on every backend. It imports no TensorFlow."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_perfkit as kp
from keras_perfkit.remembering import store
from keras_perfkit.remembering.frozen_part import FrozenPart
from keras_perfkit.remembering.mixing import CheckedFunction

SAMPLES, WIDTH = 22, 6
X = np.random.default_rng(0).normal(size=(SAMPLES, WIDTH)).astype("float32")
Y = X[:, :1] - X[:, 1:2]


def frozen(*parts):
    base = keras.Sequential([keras.Input((WIDTH,)), *parts], name="base")
    base.trainable = False
    return base


def dense(units=WIDTH, **options):
    return layers.Dense(units, "tanh", **options)


def headed(*parts, **call_options):
    outputs = inputs = keras.Input((WIDTH,))
    for part in parts:
        outputs = part(outputs, **call_options)
    return keras.Model(inputs, layers.Dense(1)(layers.Dropout(0.2)(outputs)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.base, self.head = frozen(dense(), dense(4)), layers.Dense(1)

    def call(self, x):
        return self.head(self.base(ops.tanh(x) * 2) + 1)


def flat():
    model = keras.Sequential([keras.Input((WIDTH,)), dense(), dense(5), dense(3), layers.Dense(1)])
    for layer in model.layers[:2]:
        layer.trainable = False
    return model


def residual():
    inputs = keras.Input((WIDTH,))
    first = dense(trainable=False)(inputs)
    second = dense(trainable=False)(first)
    return keras.Model(inputs, layers.Dense(1)(dense()(second) + first))


def two_towers():
    inputs = keras.Input((WIDTH,))
    towers = [dense(3)(inputs), frozen(dense(2))(inputs)]
    return keras.Model(inputs, layers.Dense(1)(layers.concatenate(towers)))


def masked():
    inputs = keras.Input((WIDTH,))
    steps = layers.Masking()(layers.Reshape((WIDTH, 1))(layers.ReLU()(inputs)))
    pooled = layers.GlobalAveragePooling1D()(dense(2)(dense(3, trainable=False)(steps)))
    return keras.Model(inputs, layers.Dense(1)(layers.Lambda(ops.nan_to_num)(pooled)))


class Applies(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


def centred(x):
    return x - ops.mean(x, 0, keepdims=True)


def by_the_largest(x):
    return x / ops.maximum(ops.max(x), 5)


def frozen_with_dropout():
    return frozen(dense(5), layers.Dropout(0.5), dense(4))


# With the widths of what is remembered of a sample in training.
MODELS = {
    "nested": (lambda: headed(frozen(dense(), layers.BatchNormalization(), dense(4))), [4]),
    "subclassed": (Subclassed, [4]),
    "flat": (flat, [5]),
    "residual": (residual, [WIDTH, WIDTH]),
    "two towers": (two_towers, [2]),
    "masked": (masked, [3 * WIDTH]),
    "active dropout": (lambda: headed(frozen_with_dropout()), [5]),
    "dropout at rest": (lambda: headed(frozen_with_dropout(), training=False), [4]),
    "mixing inside": (lambda: headed(frozen(dense(5), Applies(centred), dense(4))), [5]),
    "mixing in front": (lambda: headed(Applies(by_the_largest), frozen(dense(4))), []),
    "noise in front": (lambda: headed(layers.GaussianNoise(0.1), frozen(dense(4))), []),
    "trained in front": (lambda: headed(dense(), frozen(dense(4))), []),
    "state in front": (
        lambda: headed(layers.BatchNormalization(center=False, scale=False), frozen(dense(4))),
        [],
    ),
    "a loss of its own": (
        lambda: headed(frozen(dense(5), dense(4, activity_regularizer="l2"))),
        [5],
    ),
}


def compiled(make, **options):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    return model


def remembering(model):
    return kp.speedups.apply(model, "remembered_features")


def train(model, *callbacks, x=X, **options):
    keras.utils.set_random_seed(1)
    options = {"batch_size": 4, "epochs": 3, "verbose": 0, "callbacks": list(callbacks), **options}
    return model.fit(x, Y[: len(x)], **options).history


def assert_alike(run, make, change=remembering, **options):
    """`run(model)` gives logs."""
    plain = compiled(make, **options)
    expected = run(plain)
    model = change(compiled(make, **options))
    logs = run(model)
    assert logs.keys() == expected.keys()
    pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
    for ours, theirs in (*pairs, *((logs[name], expected[name]) for name in logs)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return model


class Lookups:
    """Notes each batch for which a step was given features."""

    def __init__(self, monkeypatch):
        self.batches = []
        own = FrozenPart.features

        def features(part, leaves):
            before, depth = part.rows_computed, len(self.batches)
            found = own(part, leaves)
            widths = sorted(each[0].size for each in found if each.dtype != bool)  # No masks.
            self.batches[depth:] = [(part._mode, widths, part.rows_computed - before)]
            return found

        monkeypatch.setattr(FrozenPart, "features", features)

    def computed(self, mode="train"):
        return sum(rows for each, _, rows in self.batches if each == mode)

    @property
    def widths(self):
        return next((widths for mode, widths, _ in self.batches[::-1] if mode == "train"), [])


@pytest.fixture
def lookups(monkeypatch):
    return Lookups(monkeypatch)


@pytest.mark.parametrize("name", MODELS)
def test_the_largest_frozen_part_runs_once_for_each_sample(name, lookups):
    make, widths = MODELS[name]
    assert_alike(train, make)
    assert lookups.widths == widths
    assert lookups.computed() == SAMPLES * bool(widths)


def test_validation_and_a_later_fit_are_remembered(lookups):
    def run(model):
        train(model, validation_data=(X[:7] + 1, Y[:7]))
        return train(model, x=X[::-1], batch_size=5, validation_data=(X[:7] + 1, Y[:7]))

    assert_alike(run, MODELS["nested"][0])
    assert (lookups.computed(), lookups.computed("test")) == (SAMPLES, 7)


def test_one_new_sample_is_never_computed_alone(lookups, monkeypatch):
    """oneDNN is very slow on one image."""
    sizes, own = [], CheckedFunction.__init__

    def noting_sizes(checked, function, *others):
        own(checked, lambda inputs: sizes.append(len(inputs[0])) or function(inputs), *others)

    def run(model):
        train(model, x=X[1:9], epochs=1)
        return train(model, x=X[:8])

    monkeypatch.setattr(CheckedFunction, "__init__", noting_sizes)
    assert_alike(run, flat)
    assert lookups.computed() == 9
    assert min(sizes) > 1


def test_only_the_new_samples_of_a_batch_are_computed(lookups):
    def run(model):
        train(model, x=X[:9], epochs=1)
        return train(model)

    assert_alike(run, flat)
    assert lookups.computed() == SAMPLES


def scale_the_base(model):
    base = model.get_layer("base")
    base.set_weights([1.5 * each for each in base.get_weights()])


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_begin", "on_train_batch_end"])
def test_weights_that_a_callback_assigns_count_at_once(hook, lookups):
    def run(model):
        turns = iter(range(99))

        def act(index, logs):
            if next(turns) == (8 if "batch" in hook else 1):
                scale_the_base(callback.model)

        callback = keras.callbacks.LambdaCallback(**{hook: act})
        return train(model, callback, validation_data=(X[:7], Y[:7]))

    assert_alike(run, MODELS["nested"][0])
    assert SAMPLES < lookups.computed() <= 2 * SAMPLES


def test_loaded_weights_count(tmp_path):
    other = compiled(MODELS["nested"][0])
    scale_the_base(other)
    other.save_weights(tmp_path / "other.weights.h5")

    def run(model):
        train(model)
        model.get_layer("base").set_weights(other.get_layer("base").get_weights())
        train(model)
        model.load_weights(tmp_path / "other.weights.h5")
        return train(model)

    assert_alike(run, MODELS["nested"][0])


def thaw(model):
    model.layers[1].trainable = True


def halve_the_precision(model):
    model.layers[1].dtype_policy = "mixed_float16"


def swap_the_activation(model):
    model.layers[1].activation = keras.activations.relu


@pytest.mark.parametrize("change", [thaw, halve_the_precision, swap_the_activation])
def test_a_changed_setting_counts_after_compile(change, lookups):
    def run(model):
        train(model)
        change(model)
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return train(model, shuffle=False)

    assert_alike(run, flat)
    assert lookups.computed() == 2 * SAMPLES


def test_features_that_depend_on_the_batch_size_are_given_up():
    def by_size(x):
        return x / ops.cast(ops.shape(x)[0], x.dtype)

    assert_alike(train, lambda: headed(frozen(dense(4), Applies(by_size))))


def test_past_the_budget_the_rest_is_computed(lookups, monkeypatch):
    rooms = iter([2 * 4 * (5 * 4 + store._BYTES_ROUND_AN_ARRAY)])
    monkeypatch.setattr(store, "room_bytes", lambda: next(rooms, 0))
    assert_alike(train, flat)
    assert lookups.computed() == 3 * SAMPLES - 2 * 8
