"""Models of tables, whose words are looked up for many steps at once."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import calls_of
from keras import layers
from support import assert_same_weights, fit, tiny_model

import keras_perfkit as kp
from keras_perfkit.fusion import budgeted, loops

ROWS = 403


@pytest.fixture(autouse=True)
def begins_in_xla_and_stays(monkeypatch):
    monkeypatch.setattr(budgeted, "BATCHES_THAT_REPAY_XLA", 1)
    monkeypatch.setattr("keras_perfkit.fusion.planned.BATCHES_THAT_REPAY_XLA", 1)
    monkeypatch.setattr(budgeted.BudgetedChooser, "_next_race", lambda chooser: None)


def rows(shape=(-1, 1), longest="c"):
    rng = np.random.default_rng(0)
    columns = {
        "word": rng.choice(["a", "b", longest, "", "é"], ROWS),
        "amount": rng.normal(size=ROWS).astype("float32"),
        "code": rng.integers(0, 6, ROWS),
    }
    columns = {name: each.reshape(shape) for name, each in columns.items()}
    return tf.data.Dataset.from_tensor_slices((columns, rng.normal(size=ROWS).astype("float32")))


def build(words=lambda: layers.StringLookup(vocabulary=["a", "b", "é"], output_mode="one_hot")):
    keras.utils.set_random_seed(0)
    dtypes = {"word": "string", "amount": "float32", "code": "int64"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    codes = layers.IntegerLookup(vocabulary=[4, 2, 1], output_mode="one_hot")
    parts = [words()(inputs["word"]), inputs["amount"], codes(inputs["code"])]
    x = layers.concatenate([keras.ops.cast(each, "float32") for each in parts])
    model = keras.Model(inputs, layers.Dense(1)(layers.Dropout(0.2)(layers.Dense(4, "tanh")(x))))
    model.compile("adam", "mse", metrics=["mae"])
    return model


def assert_as_keras(make_data, *callbacks, **options):
    results = []
    for change in (kp.accelerate, lambda model: model):
        model = change(build(**options))
        history = fit(model, make_data(), *callbacks, epochs=3, validation_data=make_data())
        results.append((model, history))
    (model, history), (plain, plain_history) = results
    assert history == {name: pytest.approx(each, rel=1e-4) for name, each in plain_history.items()}
    assert_same_weights(model, plain, atol=1e-5)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: rows().shuffle(100, seed=1).batch(8).prefetch(2),
        lambda: rows(shape=(-1,)).take(300).shuffle(ROWS, seed=1).batch(8),
        lambda: rows().shuffle(100, seed=1).batch(8, drop_remainder=True),
    ],
    ids=["a short batch", "flat columns", "even batches"],
)
def test_lookups_come_before_xla_s_loop(make_data, monkeypatch):
    calls = calls_of(monkeypatch)
    assert_as_keras(make_data)
    # Validation is in a graph loop.
    assert {scope for scope, _ in calls} == {"loop", None}
    assert max(steps for scope, steps in calls if scope) > 30


def test_calls_that_begin_inside_a_stack_get_their_own_rows(monkeypatch):
    calls, losses = calls_of(monkeypatch), []
    hook = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append(logs["loss"])
    )
    assert_as_keras(lambda: rows().shuffle(100, seed=1).batch(8), hook)
    assert calls.count(("loop", 1)) >= 150
    assert losses[: len(losses) // 2] == pytest.approx(losses[len(losses) // 2 :], rel=1e-4)


def test_a_front_that_mixes_rows_takes_each_batch_by_itself(monkeypatch):
    def words():
        def of_the_batch(x):
            return tf.strings.length(x + tf.strings.reduce_join(x[:2]))

        return layers.Lambda(of_the_batch, output_shape=(1,), dtype="string")

    calls = calls_of(monkeypatch)
    assert_as_keras(lambda: rows().shuffle(100, seed=1).batch(8), words=words)
    assert {scope for scope, _ in calls} == {"rest", None}


def test_long_texts_are_not_stacked(monkeypatch):
    stacked = []
    monkeypatch.setattr(loops.StackLoop, "__init__", lambda *args: stacked.append(args))
    assert_as_keras(lambda: rows(longest="c" * 70_000).shuffle(100, seed=1).batch(8))
    assert not stacked


@pytest.mark.parametrize(("epochs", "steps_alone"), [(3, 3), (130, 0)])
def test_xla_compiles_for_the_short_batch_only_if_it_comes_often(epochs, steps_alone, monkeypatch):
    x = np.random.default_rng(0).normal(size=(42, 3)).astype("float32")
    calls, model, plain = calls_of(monkeypatch), kp.accelerate(tiny_model()), tiny_model()
    for each in (model, plain):
        each.fit(x, x[:, :1], batch_size=4, epochs=epochs, shuffle=False, verbose=0)
    assert sum(steps for _, steps in calls) == 11 * epochs - steps_alone
    assert_same_weights(model, plain, atol=1e-4)
