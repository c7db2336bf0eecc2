"""What `accelerate` tries and keeps, at given paces, and what it remembers of that."""

import os

import keras
import pytest
import tensorflow as tf
from keras import layers
from paced_loops import PacedLoops
from support import assert_same_weights, dataset, fit, tiny_model
from tensorflow.python.framework import config as tf_config

import keras_perfkit as kp
from keras_perfkit.fusion import prospects
from keras_perfkit.system import remembered

# 400 steps: too few to begin in XLA untimed.
DATA, EPOCHS = dataset(400), 4


def accelerated(*hidden, data=DATA, epochs=EPOCHS, skip=(), **compile_args):
    model = kp.accelerate(tiny_model(*hidden, **compile_args), skip=skip)
    fit(model, data, epochs=epochs)
    return model


def where_xla_wins(monkeypatch, **changes):
    paces = {"direct": 0.1, "graph": 0.1, "XLA": 0.025, "Keras": 0.2}
    return PacedLoops(monkeypatch, **{**paces, **changes})


def test_a_trial_that_wins_is_kept_and_its_gain_reported(monkeypatch, capsys):
    loops, plain = where_xla_wins(monkeypatch, warm_up=0.5), tiny_model()
    model = accelerated()
    assert loops.names == ["direct", "XLA", "Keras"]
    assert loops.steps_on("XLA") > 300
    plan = kp.speedup_plan(model)
    assert (plan["jit_compile"].is_on, plan["jit_compile"].gain) == (True, pytest.approx(4))
    assert plan.gain == pytest.approx(8)
    assert "A step took 25 ms: 8.0x as fast as on Keras's own" in capsys.readouterr().out
    fit(plain, DATA, epochs=EPOCHS)
    assert_same_weights(model, plain)


def test_a_trial_that_loses_costs_few_steps(monkeypatch):
    loops = where_xla_wins(monkeypatch, XLA=0.4)
    choice = kp.speedup_plan(accelerated())["jit_compile"]
    assert 0 < loops.steps_on("XLA") < 5
    assert (choice.is_on, choice.gain) == (False, pytest.approx(0.25))


def test_nothing_is_tried_that_the_rest_of_the_run_would_not_repay(monkeypatch):
    loops = where_xla_wins(monkeypatch, warm_up=30.0)
    plan = kp.speedup_plan(accelerated())
    assert loops.names == ["direct"]
    assert "too short" in plan["jit_compile"].reason


@pytest.mark.parametrize("has_onednn", [True, False])
def test_attention_needs_a_longer_run_for_a_trial_beside_onednn(has_onednn, monkeypatch):
    monkeypatch.setattr(prospects, "onednn_is_on", lambda: has_onednn)
    loops, inputs = where_xla_wins(monkeypatch, warm_up=2.0), keras.Input((3,))
    tokens = layers.Reshape((3, 1))(inputs)
    attended = layers.MultiHeadAttention(1, 2)(tokens, tokens)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(attended))
    model.compile("sgd", "mse")
    fit(kp.accelerate(model), DATA, epochs=EPOCHS)
    assert ("XLA" in loops.names) != has_onednn


def test_early_stopping_shortens_the_planned_run(monkeypatch):
    loops = where_xla_wins(monkeypatch, warm_up=30.0)
    stop = keras.callbacks.EarlyStopping("loss", min_delta=100)
    fit(kp.accelerate(tiny_model()), DATA, stop, epochs=1000)
    assert loops.names == ["direct"]


def test_a_long_run_begins_in_xla_and_leaves_it_where_it_loses(monkeypatch):
    loops = where_xla_wins(monkeypatch, XLA=0.4)
    model = accelerated(epochs=21)
    assert loops.names[:2] == ["XLA", "graph"]
    assert loops.steps_on("graph") > 2000
    assert not kp.speedup_plan(model)["jit_compile"].is_on


def test_on_large_batches_xla_has_to_win_a_trial_first(monkeypatch):
    monkeypatch.setattr(prospects, "_NUMBERS_OF_LARGE_OPS", 4)
    loops = where_xla_wins(monkeypatch)
    model = accelerated(epochs=21)
    assert loops.names[:2] == ["graph", "XLA"]
    assert kp.speedup_plan(model)["jit_compile"].is_on


def test_keras_own_function_runs_where_it_wins(monkeypatch):
    loops = where_xla_wins(monkeypatch, Keras=0.01, XLA=0.1)
    assert not kp.speedup_plan(accelerated())["fuse_steps"].is_on
    assert loops.steps_on("Keras") > 300


def test_xla_stays_out_where_compile_or_skip_says_so(monkeypatch):
    loops, model = where_xla_wins(monkeypatch), kp.accelerate(tiny_model())
    model.compile("sgd", "mse", jit_compile=False)
    fit(model, DATA, epochs=EPOCHS)
    accelerated(skip=["jit_compile"])
    assert "XLA" not in loops.names
    assert "jit_compile=False" in kp.speedup_plan(model)["jit_compile"].reason


def test_xla_stays_in_where_compile_asks_for_it(monkeypatch):
    loops = where_xla_wins(monkeypatch, XLA=0.4, Keras=0.4)
    accelerated(jit_compile=True)
    assert {"direct", "graph"}.isdisjoint(loops.names)


def test_xla_stays_out_where_it_would_draw_other_numbers(monkeypatch):
    loops, noise = where_xla_wins(monkeypatch), lambda: layers.GaussianNoise(1.0)
    model, plain = accelerated(noise), tiny_model(noise)
    fit(plain, DATA, epochs=EPOCHS)
    assert "XLA" not in loops.names
    assert_same_weights(model, plain)


def looked_up():
    as_text = layers.Lambda(lambda x: tf.strings.as_string(tf.cast(x, tf.int32)), output_shape=(3,))
    lookup = layers.StringLookup(vocabulary=["0", "1", "-1"])
    return [as_text, lookup, layers.Embedding(4, 2), layers.Dropout(0.2), layers.Flatten()]


def augmented(zoom):
    return [layers.Reshape((3, 1, 1)), layers.RandomFlip(), zoom, layers.Flatten()]


@pytest.mark.parametrize(
    ("front", "compiles"),
    [
        (looked_up, True),
        (lambda: augmented(layers.RandomZoom(0.3)), True),
        # Its second draw must wait for the first one's write to the seed.
        (lambda: augmented(layers.RandomTranslation(0.3, 0.3)), False),
    ],
    ids=["lookup", "augmentation", "two draws"],
)
def test_xla_compiles_what_comes_after_the_ops_that_it_lacks(front, compiles, monkeypatch):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), *front(), layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    loops, model, plain = where_xla_wins(monkeypatch), kp.accelerate(build()), build()
    history, plain_history = (fit(each, DATA, epochs=EPOCHS) for each in (model, plain))
    assert (loops.steps_on("XLA") > 300) == compiles
    assert history["mae"] == pytest.approx(plain_history["mae"], rel=1e-4)
    assert_same_weights(model, plain, atol=1e-4)


def test_an_error_of_the_front_comes_at_its_step(monkeypatch):
    def build():
        keras.utils.set_random_seed(0)
        lookup = layers.IntegerLookup(vocabulary=[1], num_oov_indices=0, output_mode="count")
        model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    words = tf.cast(tf.range(1600) == 1500, tf.int64)[:, None] + 1
    data = tf.data.Dataset.from_tensor_slices((words, tf.ones(1600))).batch(4)
    loops, model, plain = where_xla_wins(monkeypatch), kp.accelerate(build()), build()
    for each in (model, plain):
        with pytest.raises(tf.errors.InvalidArgumentError, match="OOV"):
            fit(each, data, epochs=2)
    assert loops.steps_on("XLA") > 100
    assert int(model.optimizer.iterations) in (375, 376)
    assert_same_weights(model, plain)


def test_under_op_determinism_no_clock_decides(monkeypatch):
    loops = where_xla_wins(monkeypatch, Keras=0.001)
    accelerated()
    tf.config.experimental.enable_op_determinism()
    try:
        loops.calls.clear()
        accelerated()
    finally:
        tf_config.disable_op_determinism()
    assert loops.names == ["direct"]


def files_in(cache):
    return sorted(cache.glob("keras-perfkit/*/*"))


def test_a_second_run_begins_on_the_winner_and_tries_nothing(monkeypatch):
    loops = where_xla_wins(monkeypatch, warm_up=0.5)
    accelerated()
    loops.calls.clear()
    model = accelerated()
    assert loops.names == ["XLA"]
    assert kp.speedup_plan(model).gain == pytest.approx(8)


@pytest.mark.parametrize("change", ["model", "batch", "release", "machine"])
def test_what_is_remembered_is_not_used_for_another(change, monkeypatch):
    loops = where_xla_wins(monkeypatch)
    accelerated()
    loops.calls.clear()
    if change == "release":
        monkeypatch.setattr(kp, "__version__", "99")
    if change == "machine":
        monkeypatch.setattr(remembered.cpu, "model_name", lambda: "another processor")
    hidden = [lambda: layers.Dense(2)] * (change == "model")
    accelerated(*hidden, data=DATA.rebatch(2) if change == "batch" else DATA, epochs=1)
    assert loops.names[0] == "direct"


DAMAGE = {
    "cut short": b'{"step_seconds": {"XL',
    "not text": b"\xff\xfe\x00",
    "other types": b'{"step_seconds": {"XLA": "fast"}}',
    "no time": b'{"step_seconds": {"XLA": 0, "direct": -1}}',
    "nested": b'{"x":' * 3000,
    "huge": b" " * 2**20,
}


@pytest.mark.parametrize("content", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_record_is_measured_again(content, monkeypatch, cache_folder):
    loops = where_xla_wins(monkeypatch, warm_up=30.0)
    expected = accelerated(epochs=1)
    (file,) = files_in(cache_folder)
    record = file.read_bytes()
    file.write_bytes(content)
    assert_same_weights(accelerated(epochs=1), expected)
    assert loops.names == ["direct"]
    assert len(file.read_bytes()) == pytest.approx(len(record), abs=40)


def test_a_cache_that_cannot_be_written_costs_only_speed(monkeypatch, cache_folder):
    (cache_folder / "keras-perfkit").write_text("a file in its place")
    loops = where_xla_wins(monkeypatch)
    for _ in range(2):
        loops.calls.clear()
        assert kp.speedup_plan(accelerated())["jit_compile"].is_on
        assert loops.names[0] == "direct"


def test_the_cache_keeps_only_its_newest_records(cache_folder):
    for number in range(remembered.MOST_FILES + 20):
        remembered.remember(f"{number:04}", number)
        os.utime(files_in(cache_folder)[-1], (number, number))
    remembered.remember("long", "x" * remembered.MOST_BYTES)
    assert len(files_in(cache_folder)) == remembered.MOST_FILES
    assert [remembered.recall(key, int) for key in ("0019", "0020", "long")] == [None, 20, None]
