"""Files are decoded once, and again when they change."""

import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings, strategies as st
from pipeline_support import assert_same_passes, kinds_of, one_pass, repaired

import keras_perfkit as kp
from keras_perfkit.data.stages import read_stages
from keras_perfkit.repairing import file_stamps, file_table, memos
from keras_perfkit.repairing.repair import Need

Dataset = tf.data.Dataset


@pytest.fixture
def settling(monkeypatch):
    """Gives a function that waits until the stamps of all files count."""
    monkeypatch.setattr(file_stamps, "_SECONDS_TO_SETTLE", 0.02)
    return lambda: time.sleep(0.05)


@pytest.fixture
def no_room_for_a_table(monkeypatch):
    monkeypatch.setattr(file_table, "room_bytes", lambda: 0)


@pytest.fixture(params=["table", "memo"])
def either_way(request):
    if request.param == "memo":
        request.getfixturevalue("no_room_for_a_table")


@pytest.fixture
def photos(tmp_path):
    def write(name, shade):
        pixels = np.full((6, 6, 3), shade, "uint8")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(tf.io.encode_png(pixels).numpy())

    for number in range(10):
        write(f"{number % 2}/{number}.png", 20 * number)
    return write


def from_directory(folder):
    return keras.utils.image_dataset_from_directory(folder, image_size=(4, 4), batch_size=3)


def naive(folder):
    paths = Dataset.from_tensor_slices(sorted(map(str, folder.glob("*/*.png"))))
    images = paths.map(tf.io.read_file).map(lambda text: tf.io.decode_png(text, 3))
    return images.map(lambda x: tf.image.resize(x, (4, 4))).shuffle(6).batch(3)


@pytest.mark.parametrize("make", [from_directory, naive])
def test_a_memo_knows_files_by_their_content(make, photos, tmp_path, no_room_for_a_table):
    result = assert_same_passes(
        lambda: make(tmp_path), lambda number: photos("1/3.png", 7 * (number // 2)), passes=4
    )
    (memo,) = result.memos
    assert int(memo._hits) == 4 * 10 - 11


def test_settled_files_are_not_read_until_one_changes(
    photos, tmp_path, settling, no_room_for_a_table
):
    def between(number):
        if number in (0, 4):
            photos("1/3.png", number)
        settling()

    (memo,) = assert_same_passes(lambda: from_directory(tmp_path), between, passes=7).memos
    memo.begin_pass()
    assert int(tf.raw_ops.LookupTableSizeV2(table_handle=memo._by_name)) == 10


@pytest.mark.parametrize("name", ["repaired_pipeline", "accelerate"])
def test_fit_sees_a_settled_file_that_a_callback_changes(
    name, photos, tmp_path, settling, either_way
):
    def begin(epoch, logs):
        if epoch in (0, 4):
            photos("1/3.png", 250 * (epoch == 4))
        settling()

    def history_of(change):
        keras.utils.set_random_seed(0)
        parts = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4, 4, 3)), *parts])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        data = {"x": from_directory(tmp_path), "validation_data": from_directory(tmp_path)}
        callback = keras.callbacks.LambdaCallback(on_epoch_begin=begin)
        history = change(model).fit(**data, epochs=9, callbacks=[callback], verbose=0).history
        return history["loss"], history["val_loss"]

    ours = history_of(
        kp.accelerate if name == "accelerate" else lambda m: kp.speedups.apply(m, name)
    )
    np.testing.assert_allclose(ours, history_of(lambda model: model), rtol=1e-5)


def test_a_file_that_breaks_fails_at_its_batch(photos, tmp_path, either_way):
    def between(number):
        photos("1/3.png", 0)
        if number == 1:
            (tmp_path / "1/3.png").write_bytes(b"no image")
        elif number == 2:
            (tmp_path / "1/3.png").unlink()

    assert_same_passes(lambda: from_directory(tmp_path), between, passes=4)


def test_a_file_that_is_read_in_a_call_is_not_remembered(photos, tmp_path):
    def make():
        load = tf.function(lambda path: tf.io.decode_png(tf.io.read_file(path)))
        return Dataset.list_files(str(tmp_path / "*/*.png")).map(lambda path: load(path)).batch(3)

    assert_same_passes(make, lambda number: photos("1/3.png", number))


def test_past_the_budget_the_rest_is_decoded(photos, tmp_path, monkeypatch, no_room_for_a_table):
    rooms = iter([2 * 3 * 350])
    monkeypatch.setattr(memos, "room_bytes", lambda: next(rooms, 0))
    (memo,) = assert_same_passes(lambda: naive(tmp_path)).memos
    assert 0 < int(memo._hits) < 2 * 10


def test_a_single_pass_is_only_made_parallel(photos, tmp_path):
    result = repaired(naive(tmp_path), Need(1))
    assert kinds_of(result) == []
    assert [each.is_parallel for each in read_stages(result.dataset) if each.function] == [True]


def test_a_good_pipeline_is_left_as_it_is(photos, tmp_path):
    assert repaired(from_directory(tmp_path).cache().shuffle(4).prefetch(2)) is None


def paths_in(folder):
    return sorted(map(str, folder.glob("*/*.png")))


def load(path):
    return tf.image.resize(tf.io.decode_png(tf.io.read_file(path), 3), (2, 2))


STAGES = {
    "shuffle": lambda d: d.shuffle(4),
    "fixed shuffle": lambda d: d.shuffle(20, reshuffle_each_iteration=False),
    "repeat": lambda d: d.repeat(2),
    "skip": lambda d: d.skip(1),
    "shard": lambda d: d.shard(2, 1),
    "prefetch": lambda d: d.prefetch(2),
}
LATER = {
    "batch": lambda d: d.batch(3),
    "even batch": lambda d: d.batch(2, drop_remainder=True),
    "cheap map": lambda d: d.map(lambda x: x / 2),
    "random map": lambda d: d.map(lambda x: x + tf.random.uniform([])),
    "ignore_errors": lambda d: d.ignore_errors(),
    **STAGES,
}


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    before=st.lists(st.sampled_from(list(STAGES)), max_size=3),
    after=st.lists(st.sampled_from(list(LATER)), max_size=3, unique=True),
)
def test_any_pipeline_of_files_gives_the_same(before, after, photos, tmp_path, settling):
    def make():
        dataset = Dataset.from_tensor_slices(paths_in(tmp_path))
        for name in before:
            dataset = STAGES[name](dataset)
        dataset = dataset.map(load)
        for name in after:
            dataset = LATER[name](dataset)
        return dataset

    def between(number):
        if number in (0, 2):
            photos("1/3.png", 1 + number)
            settling()

    if len(before) + len(after) < 3 or "repeat" not in before:  # Or a pass is too long to compare.
        assert_same_passes(make, between, passes=4)


@pytest.mark.parametrize("make", [from_directory, naive])
def test_a_full_table_reads_no_file_until_one_changes(make, photos, tmp_path, settling):
    settling()
    result, fullness = repaired(make(tmp_path)), []
    (table,) = result.holders
    for number in range(5):
        if number == 3:
            photos("1/3.png", 255)
            settling()
        batches = one_pass(None, result)
        fullness.append(table.is_full)
        assert max(np.max(each[0]) for each in batches) == (255 if number >= 3 else 180)
    assert fullness == [False, True, True, False, True]
    stages = read_stages(result.when_full.dataset)
    assert not any("ReadFile" in each.ops for each in stages)
    assert table.bytes_held == 10 * (4 * 4 * 3 * 4 + 4 * (make is from_directory))


def test_a_check_of_a_file_fails_in_every_pass(photos, tmp_path, settling):
    def checked(path):
        image = load(path)
        slowly = tf.reduce_max(tf.linalg.inv(tf.eye(200) + image[0, 0, 0])) * 0
        tf.debugging.assert_none_equal(image + slowly, 60.0)
        return image

    def make():
        return Dataset.from_tensor_slices(paths_in(tmp_path)).map(checked).ignore_errors().batch(2)

    settling()
    assert kinds_of(assert_same_passes(make)) == ["FileTable"]


def test_a_folder_that_is_swapped_for_an_old_one_is_read(photos, tmp_path, settling):
    for number in (1, 3, 5, 7, 9):
        photos(f"other/{number}.png", 255)
    settling()
    result = repaired(Dataset.list_files(str(tmp_path / "1/*.png")).map(load).batch(5))
    assert kinds_of(result) == ["FileTable"]
    assert np.max(one_pass(None, result)) == 180
    (tmp_path / "1").rename(tmp_path / "old"), (tmp_path / "other").rename(tmp_path / "1")
    assert np.min(one_pass(None, result)) == 255


def test_each_file_of_a_row_counts_also_if_its_name_is_computed(photos, tmp_path, settling):
    def make():
        def pair(n):
            names = (tf.strings.format(f"{side}/{{}}.png", 2 * n + side) for side in (0, 1))
            return tuple(load(f"{tmp_path}/" + each) for each in names)

        return Dataset.range(5).shuffle(5).map(pair).batch(2)

    def between(number):
        photos("1/3.png", number // 2) if number % 2 == 0 else None
        settling()

    assert kinds_of(assert_same_passes(make, between, passes=4)) == ["FileTable"]


def test_what_has_no_stamp_or_no_one_shape_is_known_by_its_content(photos, tmp_path):
    (tmp_path / "name").write_text(paths_in(tmp_path)[0])
    for paths, function in (
        ([f"file://{tmp_path}/1/3.png"], load),
        ([str(tmp_path / "name")], lambda path: load(tf.io.read_file(path))),
        (paths_in(tmp_path), lambda path: tf.io.decode_png(tf.io.read_file(path))),
    ):
        assert kinds_of(repaired(Dataset.from_tensor_slices(paths).map(function))) == [
            "ElementMemo"
        ]


def test_a_slow_mount_is_not_asked_about_each_file(photos, tmp_path, monkeypatch):
    asked, own = [], os.stat

    def slowly(path, **options):
        if isinstance(path, bytes):
            asked.append(time.sleep(0.3))
        return own(path, **options)

    monkeypatch.setattr(os, "stat", slowly)
    assert kinds_of(repaired(naive(tmp_path))) == ["ElementMemo"]
    assert 0 < len(asked) <= 2


def test_no_table_is_reserved_for_files_that_the_run_does_not_reach(photos, tmp_path):
    assert kinds_of(repaired(from_directory(tmp_path), Need(2, batches=3))) == ["ElementMemo"]


def test_a_pass_that_spans_epochs_sees_a_change(photos, tmp_path, settling):
    """Its end is further off than tf.data reads ahead."""
    paths = paths_in(tmp_path)
    rows = Dataset.from_tensor_slices(paths[:1] * 3000 + paths[-1:]).map(load, synchronous=True)
    data = rows.map(lambda x: (tf.zeros(1), x[0, 0, :1])).batch(1).prefetch(1)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae", steps_per_execution=500)
    kp.speedups.apply(model, "repaired_pipeline")
    settling()
    model.fit(data, epochs=2, verbose=0)
    photos("new.png", 100)

    def end(epoch, logs):
        if epoch == 0:
            (tmp_path / "new.png").replace(paths[0])  # At once, since it is being read.

    change = keras.callbacks.LambdaCallback(on_epoch_end=end)
    history = model.fit(data, steps_per_epoch=1000, epochs=3, callbacks=[change], verbose=0).history
    assert (history["loss"][0], history["loss"][2]) == (0, 100)
