"""Remembered features on TensorFlow. The cases of `frozen_models` run on the other backends too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from frozen_models import *  # noqa: F403
from frozen_models import (
    MODELS,
    SAMPLES,
    WIDTH,
    Applies,
    X,
    Y,
    assert_alike,
    compiled,
    dense,
    flat,
    frozen,
    headed,
    remembering,
    thaw,
    train,
)
from hypothesis import given, strategies as st
from keras import layers

import keras_perfkit as kp
from keras_perfkit.remembering import store as store_module
from keras_perfkit.remembering.store import FeatureStore, keys_of
from keras_perfkit.remembering.tensorflow_probe import TensorFlowProbe
from keras_perfkit.system import host_memory, memory_budget


def fit_on(make_data, **options):
    def run(model):
        keras.utils.set_random_seed(1)
        return model.fit(make_data(), **{"epochs": 3, "verbose": 0, **options}).history

    return run


def batches(x=X):
    return tf.data.Dataset.from_tensor_slices((x, Y)).shuffle(99).batch(4)


@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"steps_per_execution": 4}, {"metrics": ["mae"]}], ids=str
)
def test_under_any_arguments_of_compile(options, lookups):
    assert_alike(fit_on(batches), flat, **options)
    assert lookups.computed() == SAMPLES


@pytest.mark.parametrize("kind", ["TFSMLayer", "KerasLayer"])
def test_a_saved_module(kind, tmp_path, lookups):
    module = tf.Module()
    module.kernel = tf.Variable(np.eye(WIDTH, 3, dtype="float32"))
    module.__call__ = module.serve = tf.function(
        lambda x: tf.tanh(x @ module.kernel), input_signature=[tf.TensorSpec((None, WIDTH))]
    )
    tf.saved_model.save(module, tmp_path)
    make_layer = {
        "TFSMLayer": lambda: layers.TFSMLayer(str(tmp_path), "serve", trainable=False),
        "KerasLayer": lambda: kp.hub.KerasLayer(str(tmp_path)),
    }[kind]

    def run(model):
        train(model)
        # Past Keras, as a checkpoint of TensorFlow's does it.
        layer = model.layers[1]
        (kernel,) = [each.value for each in layer.weights] or [layer.resolved_object.kernel]
        kernel.assign_add(np.ones((WIDTH, 3), "float32"))
        return train(model)

    assert_alike(run, lambda: headed(make_layer()))
    assert (lookups.widths, lookups.computed()) == ([3], 2 * SAMPLES)


def test_texts(lookups):
    texts = np.array([f"w{n % 5} w{n}" for n in range(SAMPLES)], object)

    def make():
        words = layers.TextVectorization(output_mode="multi_hot", vocabulary=["w0", "w1", "w9"])
        inputs = keras.Input((), dtype="string")
        return keras.Model(inputs, layers.Dense(1)(dense(3, trainable=False)(words(inputs))))

    assert_alike(fit_on(lambda: batches(texts)), make)
    assert lookups.computed() == SAMPLES


def test_a_table_that_can_change_is_not_frozen(lookups):
    def make():
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
        scale = Applies(lambda x: x * tf.reshape(table.lookup(tf.constant([0], tf.int64)), []))
        model = headed(frozen(dense(5), scale, dense(4)))
        vars(model)["change"] = lambda: table.insert(tf.constant([0], tf.int64), [3.0])
        return model

    def run(model):
        change = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.change())
        return train(model, change)

    assert_alike(run, make)
    assert lookups.widths == [5]


def test_sequences_of_any_length(lookups):
    def data():
        rows = tf.data.Dataset.from_tensor_slices((X, Y)).enumerate()
        return rows.map(lambda n, row: (row[0][: n % 5 + 2, None], row[1])).padded_batch(4)

    def make():
        parts = [layers.Masking(), layers.GRU(3, return_sequences=True, trainable=False)]
        return keras.Sequential([keras.Input((None, 1)), *parts, layers.SimpleRNN(1)])

    assert_alike(fit_on(data), make)
    assert lookups.computed() == SAMPLES


class Student(keras.Model):
    def __init__(self, is_teacher_averaged=False):
        super().__init__()
        self.teacher, self.pupil = (
            frozen(dense(1)),
            keras.Sequential([keras.Input((WIDTH,)), dense(1)]),
        )
        self.is_teacher_averaged, self.built = is_teacher_averaged, True

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.pupil(x) - self.teacher(2 * x) - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for old, new in zip(self.teacher.weights, self.pupil.weights, strict=True):
            if self.is_teacher_averaged:
                old.assign(0.5 * (old + new))
        return {"loss": loss}


@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_teacher_in_a_step_of_the_user_s_own(is_averaged, lookups):
    assert_alike(train, lambda: Student(is_averaged))
    assert lookups.computed() == SAMPLES * (not is_averaged)


def test_a_gradient_by_the_input_goes_through_the_frozen_part(lookups):
    class Adversarial(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs = self(x)
            return super().train_step((x + tape.gradient(outputs, x), y))

    assert_alike(train, lambda: Adversarial([keras.Input((WIDTH,)), frozen(dense()), dense(1)]))
    assert lookups.batches == []


def test_a_model_that_is_built_by_its_first_step(lookups):
    def make():
        return keras.Sequential([dense(5, trainable=False), dense(3, trainable=False), dense(1)])

    assert_alike(train, make)
    assert (lookups.widths, lookups.computed()) == ([3], SAMPLES)


@pytest.mark.parametrize("is_in_the_part", [False, True])
def test_a_check_still_raises_at_its_step(is_in_the_part, lookups):
    def checked(x):
        tf.debugging.assert_less(x, 1e3, "too large")
        return x

    def run(model):
        x = X.copy()
        x[13] = 1e6
        with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
            train(model, x=x, shuffle=False)
        return {}

    def make():
        parts = [layers.Dense(4, kernel_initializer="ones"), Applies(checked)]
        return headed(frozen(*parts)) if is_in_the_part else headed(frozen(parts[0]), parts[1])

    assert_alike(run, make)
    assert lookups.computed() == 12


def test_inputs_with_different_numbers_of_rows(lookups):
    def make():
        queries, texts = keras.Input((WIDTH,)), keras.Input((WIDTH,))
        scores = dense(3)(queries) @ keras.ops.transpose(dense(3, trainable=False)(texts))
        return keras.Model((queries, texts), keras.ops.mean(scores, 1, keepdims=True))

    data = tf.data.Dataset.from_tensors(((X[:4], X[:8]), Y[:4]))
    assert_alike(fit_on(lambda: data), make)
    assert lookups.computed() == 8


def test_a_maximum_of_whole_numbers_that_most_batches_share(lookups):
    def make():
        scale = Applies(lambda x: tf.cast(x, "float32") / tf.cast(tf.reduce_max(x), "float32"))
        inputs = keras.Input((WIDTH,), dtype="int32")
        return keras.Model(inputs, dense(1)(dense(trainable=False)(scale(inputs))))

    pixels = np.where(np.arange(SAMPLES)[:, None] < 8, 255, np.abs(X) * 50).astype("int32")
    assert_alike(lambda model: train(model, x=pixels, shuffle=False), make)
    assert lookups.batches == []


def test_thawing_without_compile_counts_when_it_does_in_keras():
    def run(model):
        train(model, x=X[:20])
        thaw(model)
        return train(model, x=X[:20])

    assert_alike(run, flat)


def test_another_compile_keeps_the_features(lookups):
    def run(model):
        train(model)
        model.compile(keras.optimizers.SGD(0.01), "mae")
        return train(model)

    assert_alike(run, flat)
    assert lookups.computed() == SAMPLES


def test_a_seeded_stream_in_the_step_keeps_keras_s_function(lookups):
    noise = lambda: Applies(lambda x: x + tf.random.normal(tf.shape(x)))  # noqa: E731
    assert_alike(train, lambda: headed(frozen(dense(4)), noise()))
    assert lookups.batches == []


class OnlyInInference(layers.Layer):
    def call(self, x, training=False):
        return x if training else 2 * x


def with_contrast():
    as_image = [layers.Reshape((2, 3, 1)), layers.AutoContrast((0, 1)), layers.Flatten()]
    return headed(frozen(*as_image, dense(4)))


@pytest.mark.parametrize(
    ("make", "probes"),
    [
        (MODELS["nested"][0], 1),
        (MODELS["residual"][0], 1),
        (MODELS["two towers"][0], 1),
        (MODELS["active dropout"][0], 2),
        (MODELS["subclassed"][0], 2),
        (lambda: headed(frozen(dense(5), OnlyInInference(), dense(4))), 2),
        (with_contrast, 2),
    ],
)
def test_validation_traces_the_part_again_only_if_it_could_differ(make, probes, monkeypatch):
    made, own = [], TensorFlowProbe.__init__
    monkeypatch.setattr(TensorFlowProbe, "__init__", lambda *given: made.append(own(*given)))
    assert_alike(lambda model: train(model, validation_data=(X[:9] + 1, Y[:9])), make)
    assert len(made) == probes


def costly():
    return headed(frozen(dense(1500), dense(1500), dense(3)))


def accelerated(model):
    return kp.accelerate(model)


def test_accelerate_turns_it_on_and_says_what_it_holds(capsys, lookups):
    model = assert_alike(fit_on(batches, epochs=4), costly, accelerated)
    plan = kp.speedup_plan(model)
    assert plan["remembered_features"].is_on
    assert plan["remembered_features"].gain > 0
    assert not plan["fuse_steps"].is_on
    assert lookups.computed() == SAMPLES
    assert "B of features, within a budget of " in capsys.readouterr().out


def test_accelerate_leaves_a_cheap_part_to_fused_steps():
    plan = kp.speedup_plan(assert_alike(train, flat, accelerated))
    assert "cost less than" in plan["remembered_features"].reason
    assert plan["fuse_steps"].is_on


def test_it_steps_aside_where_no_sample_comes_twice(capsys):
    def augmented():
        counter = tf.Variable(0.0)
        return batches().map(lambda x, y: (x + counter.assign_add(0.01), y))

    model = assert_alike(fit_on(augmented, epochs=4), costly, accelerated)
    assert "no sample comes twice" in kp.speedup_plan(model)["remembered_features"].reason
    assert "of features" not in capsys.readouterr().out


def test_with_stand_ins_in_the_layers_that_train(lookups):
    def make():
        inputs = keras.Input((WIDTH,))
        outputs = layers.Reshape((2, 3, 1))(inputs)
        for is_trainable in (False, True):
            outputs = layers.Conv2D(2, 1, trainable=False, bias_initializer="ones")(outputs)
            outputs = layers.BatchNormalization(trainable=is_trainable)(outputs)
        return keras.Model(inputs, layers.Dense(1)(layers.Flatten()(outputs)))

    assert_alike(train, make, lambda model: remembering(kp.optimize(model, verbose=False)))
    assert lookups.computed() == SAMPLES


def test_the_monitor_counts_its_steps(tmp_path, lookups):
    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    train(remembering(compiled(MODELS["nested"][0])), monitor, epochs=6)
    assert lookups.computed() == SAMPLES
    assert monitor.report.verdict


def one_pass(store, start, samples=320):
    """Gives how many of its samples were known."""
    store.begin_pass()
    known = 0
    for batch in np.arange(start, start + samples).reshape(-1, 8, 1):
        if keys := store.keys_for([batch]):
            found = store.find(keys)
            known += sum(each is not None for each in found)
            if found[0] is None:
                store.add(keys, [batch])
    return known


def test_a_store_rests_and_wakes_when_samples_come_again():
    store = FeatureStore()
    assert [one_pass(store, start) for start in (0, 1000, 2000)] == [0, 0, 0]
    assert (store.is_resting, store.bytes_held) == (True, 0)
    one_pass(store, 0)
    assert one_pass(store, 0) > 256


def test_one_pass_of_new_samples_does_not_empty_a_store():
    store = FeatureStore()
    assert [one_pass(store, start) for start in (0, 0, 1000, 0)] == [0, 320, 0, 320]


def test_a_full_store_makes_room_for_other_data(monkeypatch):
    store = FeatureStore()
    rooms = lambda: 170_000 - store.bytes_held - store.bytes_promised  # noqa: E731
    monkeypatch.setattr(store_module, "room_bytes", rooms)
    known = [one_pass(store, start, samples=640) for start in (0, 0, 1000, 1000)]
    assert known[:3] == [0, 640, 0]
    assert known[3] > 320


def test_the_budget_follows_a_container_s_limit(tmp_path, monkeypatch):
    (tmp_path / "memory.stat").write_text("inactive_file 0\n")
    (usage := tmp_path / "memory.current").write_text(str(2**20))
    container = host_memory.Container(2**21, tmp_path, host_memory._FILES_OF_VERSION[2])
    monkeypatch.setattr(host_memory, "find_container", lambda: container)
    monkeypatch.setattr(memory_budget, "_holders", type(memory_budget._holders)())
    store = FeatureStore()
    one_pass(store, 0, samples=3200)
    assert 2**17 < store.bytes_held < 2**19
    usage.write_text(str(2**21 - 1000))
    store.begin_pass()
    assert store.bytes_held == 0


@given(st.lists(st.lists(st.binary(max_size=3), min_size=2, max_size=2), min_size=1, max_size=6))
def test_keys_are_equal_for_equal_samples_alone(rows):
    texts = np.array(rows, object)
    for inputs in ([texts], [texts[:, 0], texts[:, 1]]):
        keys = keys_of(inputs)
        assert {len(each) for each in keys} == {16}
        assert [keys.index(each) for each in keys] == [rows.index(each) for each in rows]


def test_keys_tell_shapes_and_dtypes_apart():
    zeros = [np.zeros((1, 2, 3), "int32"), np.zeros((1, 3, 2), "int32"), np.zeros((1, 2, 3), "f")]
    assert len({keys_of([each])[0] for each in zeros}) == 3
