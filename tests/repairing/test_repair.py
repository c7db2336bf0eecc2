"""A repaired pipeline gives the user's elements in their order, and leaves the user's as it was."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st
from pipeline_support import assert_same_passes, kinds_of, one_pass, repaired
from support import Batches, assert_same_weights, tiny_model

import keras_perfkit as kp
from keras_perfkit.data.stages import read_stages
from keras_perfkit.repairing import tables
from keras_perfkit.repairing.repair import Need
from keras_perfkit.system import memory_budget

Dataset = tf.data.Dataset
WORDS = np.array([f"w{n % 7} w{n}" for n in range(30)])


def hashed(words):
    return tf.strings.to_hash_bucket_fast(words, 1000)


STAGES = {
    "shuffle": lambda d: d.shuffle(8),
    "fixed shuffle": lambda d: d.shuffle(50, reshuffle_each_iteration=False),
    "repeat": lambda d: d.repeat(2),
    "take": lambda d: d.take(19),
    "skip": lambda d: d.skip(2),
    "shard": lambda d: d.shard(2, 1),
    "prefetch": lambda d: d.prefetch(2),
    "cache": lambda d: d.cache(),
    "idle map": lambda d: d.map(lambda x, y: (x, y)),
    "cheap map": lambda d: d.map(lambda x, y: (x, y + 1)),
    "costly map": lambda d: d.map(lambda x, y: (x, y + hashed(x))),
    "random map": lambda d: d.map(lambda x, y: (x, y + tf.random.uniform([], 0, 9, tf.int64))),
    "joined and split": lambda d: d.batch(1).unbatch(),
    "filter": lambda d: d.filter(lambda x, y: tf.reduce_sum(y) % 5 > 0),
}
SOME = st.lists(st.sampled_from(list(STAGES)), max_size=4)


@settings(max_examples=40)
@given(before=SOME, after=SOME, drops=st.booleans(), sizes=st.sampled_from([0, 0, 3, [2, 5]]))
def test_any_pipeline_gives_the_same(before, after, drops, sizes):
    def make():
        dataset = Dataset.from_tensor_slices((WORDS, np.arange(30)))
        for name in (*before, "batch", *after):
            dataset = dataset.batch(4, drops) if name == "batch" else STAGES[name](dataset)
        return dataset.rebatch(sizes, drops) if sizes else dataset

    # How far tf.data reads into the next turn of a repeat is a matter of timing even without us.
    names = [*before, *after]
    if "repeat" not in names or "take" not in names[names.index("repeat") :]:
        assert_same_passes(make, passes=2)


def test_what_comes_before_a_rebatch_is_repaired():
    def make():
        return Dataset.from_tensor_slices(WORDS).map(hashed).shuffle(9).batch(4).rebatch(3)

    assert kinds_of(assert_same_passes(make)) == ["Table"]


@pytest.mark.parametrize("split", [lambda d: d.unbatch(), lambda d: d.rebatch([1, 3])])
def test_ragged_batches_are_split_as_they_were(split, tmp_path):
    (tmp_path / "lines").write_text("\n".join(WORDS))
    batches = tf.data.TextLineDataset(tmp_path / "lines").batch(4).map(tf.strings.bytes_split)
    assert assert_same_passes(lambda: split(batches.map(lambda x: (x, hashed(x))))) is not None


def test_records_that_are_skipped_are_not_mapped(tmp_path):
    (tmp_path / "lines").write_text("\n".join(WORDS))

    def held_after_skipping(count):
        lines = tf.data.TextLineDataset(tmp_path / "lines")
        (memo,) = assert_same_passes(lambda: lines.map(hashed).skip(count).batch(4)).memos
        memo.end_pass()
        return memo.bytes_held

    assert 0 < 10 * held_after_skipping(27) == held_after_skipping(0)


def test_a_fault_that_is_ignored_after_a_skip_moves_it_as_in_tf_data(tmp_path):
    (tmp_path / "lines").write_text("\n".join(["1", "x", *"2345678"]))

    def make():
        lines = tf.data.TextLineDataset(tmp_path / "lines")
        numbers = lines.map(lambda x: hashed(x) + tf.strings.to_number(x, tf.int64))
        return numbers.skip(3).ignore_errors()

    assert assert_same_passes(make).memos


def encoded(encode):
    rows = Dataset.from_tensor_slices(({"word": WORDS, "size": np.linspace(0, 1, 30)}, range(30)))
    return rows.shuffle(30).batch(4).map(lambda x, y: (encode(x), y))


def test_a_feature_space_becomes_a_table():
    def make():
        space = keras.utils.FeatureSpace({"word": "string_categorical", "size": "float_normalized"})
        space.adapt(encoded(lambda x: x).map(lambda x, y: x))
        return encoded(space)

    assert kinds_of(assert_same_passes(make)) == ["Table"]


def test_windows_of_a_series_become_a_table():
    def make():
        series = np.arange(40.0)[:, None]
        return keras.utils.timeseries_dataset_from_array(
            series, series, 5, batch_size=4, shuffle=True
        )

    assert assert_same_passes(make).holders[0].bytes_held == 36 * 6 * 8


def by_the_largest(values):
    return values / tf.reduce_max(values)


MIXING = {
    "a mean": lambda x: hashed(x) - tf.reduce_mean(hashed(x)),
    "a place": lambda x: hashed(x) + tf.range(tf.size(x, tf.int64)),
    "a size": lambda x: hashed(x) * tf.size(x, tf.int64),
    "padding": lambda x: tf.strings.bytes_split(tf.strings.regex_replace(x, "w", "")).to_tensor(),
    "fewer rows": lambda x: hashed(x)[1:],
    "no single row": lambda x: tf.ensure_shape(tf.squeeze(hashed(x)), [None]),
    "truth values": lambda x: hashed(x) > 500,
    "a rare maximum": lambda x: by_the_largest(tf.where(hashed(x) % 4 > 0, 9.0, 1.0)),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_map_that_mixes_a_batch_is_computed_for_each(name):
    assert_same_passes(lambda: encoded(lambda x: MIXING[name](x["word"])), passes=5)


def test_a_table_that_does_not_fit_is_not_made(monkeypatch):
    monkeypatch.setattr(tables, "room_bytes", lambda: 100)
    result = assert_same_passes(lambda: encoded(lambda x: hashed(x["word"])))
    assert sum(each.bytes_held for each in result.holders if type(each) is tables.Table) == 0


def test_a_memo_that_nothing_asks_for_is_emptied():
    counter = iter(range(10**6))

    def new_texts():
        return (str(next(counter)) for _ in range(5))

    texts = Dataset.from_generator(new_texts, output_signature=tf.TensorSpec([], tf.string))
    result, held = repaired(texts.map(hashed)), []
    for _ in range(4):
        one_pass(None, result)
        result.memos[0].end_pass()
        held.append(result.memos[0].bytes_held > 0)
    assert held == [True, True, False, False]
    assert int(tf.raw_ops.LookupTableSizeV2(table_handle=result.memos[0]._by_content)) == 0


@pytest.mark.parametrize("name", ["tokens", *MIXING])
def test_shuffled_lines_of_a_file_are_tokenized_once(name, tmp_path):
    (tmp_path / "lines").write_text("\n".join(WORDS))

    def make():
        words = keras.layers.TextVectorization(vocabulary=["w0", "w1"], output_sequence_length=3)
        lines = tf.data.TextLineDataset(tmp_path / "lines").shuffle(30).batch(4)
        return lines.map(MIXING.get(name, words))

    result = assert_same_passes(make, passes=5)
    if name == "tokens":
        (memo,) = result.memos
        passed, failed = memo._checks.numpy()
        assert failed == 0
        assert int(memo._hits) > passed >= 8


def test_what_reads_a_variable_or_a_changing_table_is_computed_anew():
    shift = tf.Variable(0, dtype=tf.int64)
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)

    def between(number):
        shift.assign(number)
        table.insert([WORDS[0]], tf.constant([number], tf.int64))

    for read in (lambda x: hashed(x) + shift, table.lookup):
        assert_same_passes(lambda read=read: encoded(lambda x: read(x["word"])), between)


def test_python_is_called_as_before():
    calls = []

    def note(word):
        calls.append(word)
        return word

    words = Dataset.from_tensor_slices(WORDS)
    words = words.map(lambda x: tf.ensure_shape(tf.numpy_function(note, [x], tf.string), []))
    result = repaired(words.map(hashed).batch(4))
    one_pass(None, result), one_pass(None, result)
    assert calls == [each.encode() for each in WORDS] * 2
    assert not any(stage.is_parallel for stage in read_stages(result.dataset))


def test_a_check_in_a_map_fails_in_every_pass():
    def checked(word):
        tf.debugging.assert_none_equal(word, WORDS[9], message="bad word")
        return hashed(word)

    assert_same_passes(lambda: Dataset.from_tensor_slices(WORDS).map(checked).batch(4))


def test_an_idle_map_between_a_shuffle_and_a_repeat():
    def make():
        return Dataset.from_tensor_slices(WORDS).map(hashed).shuffle(9).map(lambda x: x).repeat(2)

    assert_same_passes(make)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_dataset_inside_another_keeps_its_shuffle(is_captured):
    def make():
        inner = Dataset.range(6).shuffle(6)
        if is_captured:
            return Dataset.range(2).flat_map(lambda _: inner).batch(4)
        return Dataset.from_tensor_slices([inner]).flat_map(lambda each: each).batch(4)

    assert_same_passes(make, need=Need(9))


def test_no_table_is_made_of_rows_that_the_run_does_not_reach():
    rows = (
        Dataset.range(10**7).map(lambda n: (tf.fill([3], tf.cast(n, tf.float32)), [0.0])).batch(4)
    )
    model = kp.speedups.apply(tiny_model(), "repaired_pipeline")
    before = set(memory_budget._holders)
    model.fit(rows, steps_per_epoch=5, verbose=0)
    assert set(memory_budget._holders) <= before


def test_ragged_elements_pass_through():
    def make():
        words = Dataset.from_tensor_slices(WORDS).map(hashed).shuffle(9).batch(3)
        return words.map(lambda x: tf.ragged.range(x % 4)).map(lambda x: x + 1)

    assert assert_same_passes(make)


def features():
    rows = Dataset.from_tensor_slices(WORDS).shuffle(30).batch(4)
    return rows.map(lambda x: tf.cast(hashed(x), tf.float32)[:, None] / [999.0, 500.0, 800.0]).map(
        lambda x: (x, x[:, :1])
    )


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4, "validation_steps": 2}], ids=str)
def test_accelerate_repairs_for_fit_and_validation(options, capsys):
    def run(model):
        keras.utils.set_random_seed(1)
        data, validation = features().repeat(20 if options else 1), features()
        fits = [model.fit(data, epochs=20, validation_data=validation, verbose=0, **options)]
        return [each.history["val_loss"] for each in fits], one_pass(validation), weakref.ref(data)

    model, plain = kp.accelerate(tiny_model()), tiny_model()
    (losses, elements, alive), expected = run(model), run(plain)
    np.testing.assert_allclose(losses, expected[0], rtol=1e-4)
    assert elements == expected[1]
    assert_same_weights(model, plain)
    assert kp.speedup_plan(model)["repaired_pipeline"].is_on
    assert "B of input, within a budget" in capsys.readouterr().out
    gc.collect()
    assert alive() is None


def generated(wait):
    def batches():
        for index in range(5):
            wait(index)
            yield Batches(20)[index]

    return batches


def as_py_dataset(wait):
    class Waiting(Batches):
        def __getitem__(self, index):
            wait(index)
            return super().__getitem__(index)

    return Waiting(20)


SPEC = (tf.TensorSpec((4, 3)), tf.TensorSpec((4, 1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda wait: generated(wait)(),
        lambda wait: Dataset.from_generator(generated(wait), output_signature=SPEC),
        as_py_dataset,
    ],
    ids=["generator", "from_generator", "PyDataset"],
)
def test_python_loads_a_batch_while_the_one_before_it_runs(make):
    is_loading, overlaps = threading.Event(), []

    def end(batch, logs):
        if batch == 3:
            overlaps.append(is_loading.wait(20))

    data = make(lambda index: index == 4 and is_loading.set())
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=end)
    kp.accelerate(tiny_model(), verbose=False).fit(
        data, callbacks=[callback], shuffle=False, verbose=0
    )
    assert overlaps == [True]
