"""Short calls and large arrays on TensorFlow. `array_cases` also runs on the other backends."""

import functools
import gc
import re
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from array_cases import *  # noqa: F403
from array_cases import ROWS, assert_as_in_keras, small_model, two_ways
from hypothesis import given, settings, strategies as st
from support import run_python

import keras_perfkit as kp
from keras_perfkit.feeding import orders
from keras_perfkit.feeding.arrays import Arrays
from keras_perfkit.feeding.reach import may_change
from keras_perfkit.feeding.small_feed import SmallFeed
from keras_perfkit.internals.keras_loops import data_adapter

BOTH = ("short_calls", "uncopied_arrays")


def as_lists(batches):
    return [
        [
            (path, each.dtype, each.numpy().tolist())
            for path, each in keras.tree.flatten_with_path(b)
        ]
        for b in batches
    ]


@settings(max_examples=15)
@given(
    rows=st.integers(1, 23),
    batch_size=st.integers(1, 9),
    shuffle=st.sampled_from([True, False, "batch"]),
    dtype=st.sampled_from(["float64", "float16", "uint8", "bool"]),
    seed=st.integers(0, 2),
)
def test_each_way_of_reading_gives_keras_s_batches(rows, batch_size, shuffle, dtype, seed):
    keras.utils.set_random_seed(seed)
    x = {"b": np.asfortranarray(ROWS[:rows].astype(dtype)), "a": [tf.range(rows)]}
    adapter = data_adapter(x, np.arange(rows), batch_size=batch_size, shuffle=shuffle)
    arrays, own = Arrays.of(types.SimpleNamespace(data_adapter=adapter)), adapter.get_tf_dataset()
    expected = [as_lists(own) for _ in range(2)]
    for data in (SmallFeed(arrays, True), SmallFeed(arrays, False), arrays.streamed()):
        assert data.element_spec == iter(data).element_spec == own.element_spec
        assert [as_lists(iter(data)) for _ in range(2)] == expected


def test_the_order_is_keras_s_also_if_that_changes(monkeypatch):
    def backwards(self, rows):
        return rows[::-1]

    monkeypatch.setattr(type(data_adapter(ROWS)), "_tf_shuffle", backwards, raising=False)
    check = functools.cache(orders._shuffles_with_a_fixed_seed.__wrapped__)
    monkeypatch.setattr(orders, "_shuffles_with_a_fixed_seed", check)
    assert_as_in_keras(fitting(), "short_calls")


def fitting(x=ROWS, y=ROWS[:, 0], **options):
    def run(model):
        keras.utils.set_random_seed(1)
        return model.fit(x, y, **{"batch_size": 4, "epochs": 3, "verbose": 0, **options}).history

    return run


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("per_call", "options"),
    [
        (4, {"validation_data": (ROWS[:9], ROWS[:9, 0])}),
        (1, {"steps_per_epoch": 2, "validation_split": 0.4, "validation_steps": 1}),
        (1, {"y": (ROWS[:, 0] > 0).astype(int), "class_weight": {0: 1.0, 1: 3.0}}),
        (1, {"sample_weight": ROWS[:, 1] ** 2, "epochs": 12}),
    ],
)
def test_the_arguments_of_fit(per_call, options, is_large, request):
    if is_large:
        request.getfixturevalue("all_arrays_are_large")
    make = functools.partial(small_model, steps_per_execution=per_call)
    assert_as_in_keras(fitting(**options), *BOTH, make=make)


def test_no_pipeline_is_built_for_a_short_call(monkeypatch):
    model = kp.speedups.apply(small_model(), "short_calls")
    fitting()(model)
    monkeypatch.setattr(type(data_adapter(ROWS)), "get_tf_dataset", None)
    assert len(fitting(validation_data=(ROWS, ROWS[:, 0]))(model)["val_loss"]) == 3
    assert len(model.predict(ROWS, 4, verbose=0)) == len(ROWS)


def test_the_progress_output_is_keras_s(capsys):
    def run(model):
        fitting(verbose=2, validation_split=0.2)(model)
        for _ in range(2):
            model.predict(ROWS[:1])
        outputs.append(re.sub(r"\d+[mu]?s\b|[ \x08]", "", capsys.readouterr().out))
        return []

    outputs = []
    assert_as_in_keras(run, "short_calls")
    assert outputs[0] == outputs[1]
    assert outputs[0].count("1/1") >= 2


@pytest.mark.parametrize(
    "x",
    [
        {"b": ROWS[:2], "a": np.array([1, 7])},
        {"b": ROWS[:2, :2], "a": np.array([1, 4])},
        {"b": ROWS[:2], "a": np.array([1, 4, 4])},
    ],
    ids=["an index", "a shape", "a length"],
)
def test_errors_are_keras_s(x):
    def error_of(model):
        for _ in range(2):
            model.predict({"b": ROWS[:2], "a": np.array([1, 4])}, verbose=0)
        with pytest.raises((ValueError, AttributeError, tf.errors.OpError)) as caught:
            model.predict(x, verbose=0)
        return caught.type

    assert error_of(kp.speedups.apply(two_ways(), "short_calls")) is error_of(two_ways())


def test_other_kinds_of_array_go_through_keras():
    def make():
        return keras.Sequential([keras.Input((), dtype="string"), keras.layers.Hashing(9)])

    def run(model):
        return [model.predict(np.array(["a", "b"], object), verbose=0) for _ in range(3)]

    assert_as_in_keras(run, *BOTH, make=make)


def test_a_function_of_the_user_s_own_gets_a_real_iterator():
    def run(model):
        step = tf.function(lambda iterator: model.train_step(next(iterator)))
        model.train_function = step
        return fitting()(model)

    assert_as_in_keras(run, "short_calls")


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("speedups", [BOTH, ("fuse_steps",)])
def test_what_a_callback_writes_to_the_arrays_does_not_show(speedups, is_large, request):
    if is_large:
        request.getfixturevalue("all_arrays_are_large")

    def run(model):
        x = ROWS.astype("float32")
        wipe = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: x.fill(0))
        return fitting(x, callbacks=[wipe])(model)

    assert_as_in_keras(run, *speedups)


KEPT = np.zeros(4)


def test_how_a_callback_can_reach_an_array():
    class Holds(keras.callbacks.Callback):
        def __init__(self, held):
            super().__init__()
            self.held = held

    class Names(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            wipe()

    def wipe(array=None):
        KEPT[:] = 0

    lambdas = keras.callbacks.LambdaCallback
    bound = functools.partial(np.copyto, KEPT)
    through_the_model = keras.callbacks.Callback()
    through_the_model.set_model(small_model())
    through_the_model.model.targets = KEPT
    assert may_change(KEPT, [through_the_model])
    for callback in (Holds({"x": [KEPT[1:]]}), Names(), lambdas(on_epoch_end=bound)):
        assert may_change(KEPT, [callback])
    harmless = [Holds(KEPT.copy()), keras.callbacks.EarlyStopping(), kp.callbacks.Throughput()]
    assert not may_change(KEPT, harmless)


def test_nothing_holds_the_arrays_after_the_call(all_arrays_are_large):
    model, x = kp.accelerate(small_model(), verbose=False), ROWS.copy()
    alive = weakref.ref(x)
    fitting(x)(model)
    del x
    gc.collect()
    assert alive() is None


def test_a_loop_of_calls_leaves_no_objects_behind():
    model = kp.accelerate(small_model(), verbose=False)

    def objects_after(turns):
        for _ in range(turns):
            model.fit(ROWS, model.predict(ROWS, verbose=0), verbose=0)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(20)
    assert objects_after(200) - before < 100


@pytest.mark.parametrize("kind", ["in memory", "mapped"])
def test_fit_holds_no_second_copy(kind, tmp_path):
    code = """
        import sys, keras, numpy as np, psutil, keras_perfkit as kp

        shape, path = (100_000, 1000), sys.argv[2]
        is_mapped = sys.argv[1] == "mapped"
        x = np.memmap(path, "f4", "w+", shape=shape) if is_mapped else np.ones(shape, "f4")
        y = np.ones(len(x))
        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
        model.compile("sgd", "mae")
        kp.accelerate(model, verbose=False).fit(x[:2000], y[:2000], 200, verbose=0)

        def own_bytes():
            memory = psutil.Process().memory_info()
            return memory.rss - memory.shared

        before, seen = own_bytes(), []
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(own_bytes()))
        model.fit(x, y, 200, callbacks=[watch], validation_split=0.1, verbose=0)
        print((seen[0] - before) / x.nbytes)
    """
    assert float(run_python(code, kind, tmp_path / "x")) < 0.25


@pytest.mark.parametrize("source", ["large arrays", "steps_per_execution"])
def test_feeding_from_python_leaves_malloc_reusing_large_blocks(source):
    """`from_generator` would have glibc map each of them anew, in all later steps."""
    code = """
        import resource, sys, keras, numpy as np, tensorflow as tf, keras_perfkit as kp
        from keras_perfkit.engine.keras_function import KerasFunction

        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
        model.compile("sgd", "mae", steps_per_execution=2)
        x, y = np.ones((10_000, 1000), "f4"), np.ones(10_000, "f4")
        if sys.argv[1] == "large arrays":
            kp.speedups.apply(model, "uncopied_arrays").fit(x, y, 1000, verbose=0)
        else:
            data = tf.data.Dataset.from_tensors((x[:4], y[:4])).repeat(2)
            model.fit(data, verbose=0)
            function = KerasFunction(model, "train", model.train_function)
            function.run_execution(iter(data), 2, data.element_spec)

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            bytearray(2**20 * 24)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        print(min(faults() for _ in range(5)))
    """
    assert int(run_python(code, source)) < 1000
