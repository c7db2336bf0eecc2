import csv
import time

import keras
import pytest
import tensorflow as tf
from support import (
    BATCH,
    Batches,
    arrays,
    dataset,
    fit,
    generator,
    of_unknown_length,
    slow_dataset,
    slow_to_free,
    tiny_model,
)

import keras_perfkit as kp
from keras_perfkit.callbacks import Throughput

INPUTS = {
    "arrays": lambda: dict(zip("xy", arrays(30), strict=True), batch_size=BATCH),
    "tf.data": lambda: {"x": dataset(30)},
    "unknown length": lambda: {"x": of_unknown_length(dataset(30))},
    "generator": lambda: {"x": generator(30)},
    "PyDataset": lambda: {"x": Batches(30)},
}


@pytest.mark.parametrize("way", ["plain", "steps_per_execution", "fused"])
def test_counts_every_kind_of_input_with_a_short_last_batch(way):
    model = tiny_model(steps_per_execution=3 if way == "steps_per_execution" else 1)
    if way == "fused":
        kp.fuse_steps(model, 3)
    for kind, inputs in INPUTS.items():
        throughput = Throughput()
        model.fit(**inputs(), callbacks=[throughput], verbose=0)
        assert (throughput.summary.steps, throughput.summary.samples) == (8, 30), kind


def test_counts_in_a_custom_step_on_ragged_batches():
    class Custom(keras.Model):
        def train_step(self, data):
            return {"total": tf.reduce_sum(data["words"])}

    model = Custom()
    model.compile()
    words = tf.ragged.constant([[1.0], [2.0, 3.0], [4.0], [], [5.0]])
    throughput = Throughput()
    history = fit(model, tf.data.Dataset.from_tensor_slices({"words": words}).batch(2), throughput)
    assert (throughput.summary.steps, throughput.summary.samples) == (3, 5)
    assert history["total"] == [5]


def test_rate_holds_input_time_but_not_validation_or_epoch_callbacks():
    pause = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: time.sleep(1), on_test_begin=lambda *_: time.sleep(1)
    )
    data, validation = slow_dataset(0.05, samples=16), dataset(4)
    history = fit(tiny_model(), data, Throughput(), pause, epochs=2, validation_data=validation)
    # Four steps: 80 samples/s at best, and under 16 if either pause were counted.
    assert 16 < history["samples_per_second"][1] <= 80
    assert history["step_time_p95_ms"][1] >= history["step_time_ms"][1] >= 49
    assert history["warm_up_seconds"][0] > 0 == history["warm_up_seconds"][1]


def test_rate_leaves_out_the_pause_in_which_the_last_iterator_is_freed():
    history = fit(tiny_model(), slow_to_free(1.0, samples=16), Throughput(), epochs=2)
    assert history["samples_per_second"][1] > 16
    assert history["step_time_p95_ms"][1] < 1000


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tracing_and_compiling_count_as_warm_up(jit_compile):
    data = dataset(22).concatenate(dataset(3))
    throughput = Throughput()
    fit(tiny_model(jit_compile=jit_compile), data, throughput, epochs=2)
    # TensorFlow traces for 4 samples and then for any number; XLA compiles for 4, 2 and 3.
    assert throughput.summary.warm_up_steps == (3 if jit_compile else 2)


def test_csv_logger_listed_first_sees_the_values(tmp_path):
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = fit(tiny_model(), dataset(), logger, Throughput(), epochs=2)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["samples_per_second"]) for row in rows] == history["samples_per_second"]


def test_value_is_a_keras_tuner_objective(tmp_path):
    import keras_tuner

    tuner = keras_tuner.GridSearch(
        lambda hp: tiny_model(steps_per_execution=hp.Choice("steps", [1, 2])),
        objective=keras_tuner.Objective("samples_per_second", "max"),
        directory=tmp_path,
    )
    tuner.search(dataset(), callbacks=[Throughput()], verbose=0)
    assert [trial.score > 0 for trial in tuner.oracle.trials.values()] == [True, True]
