"""What an error cuts short is charged to the part in which it came."""

import time

import keras
import pytest
from support import arrays, dataset, slow_dataset, tiny_model

import keras_perfkit as kp


def seconds_by_label(folder, data, *callbacks, **options):
    monitor = kp.callbacks.PerfMonitor(folder, verbose=False)
    with pytest.raises((KeyboardInterrupt, Exception), match="stop"):
        tiny_model().fit(data, callbacks=[*callbacks, monitor], verbose=0, **options)
    return {each.label: each.seconds for each in monitor.report.parts}, monitor.report.reason


def hang(*_):
    time.sleep(1)
    raise KeyboardInterrupt("stop")


def test_a_hook(tmp_path):
    seconds, _ = seconds_by_label(tmp_path, dataset(), keras.callbacks.LambdaCallback(None, hang))
    assert seconds["LambdaCallback.on_epoch_end"] >= 1


def test_a_validation(tmp_path):
    class Impatient(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            if batch == 30:
                raise KeyboardInterrupt("stop")

    validation = slow_dataset(0.03, 400)
    seconds, reason = seconds_by_label(tmp_path, dataset(), Impatient(), validation_data=validation)
    assert seconds["validation"] >= 0.03 * 25
    assert "has not run yet" not in reason


def test_a_loader(tmp_path):
    def batches():
        yield from [arrays(4)] * 30
        time.sleep(1)
        raise OSError("stop")

    seconds, _ = seconds_by_label(tmp_path, batches(), shuffle=False)
    assert seconds["input: the unfinished step"] >= 0.5


def test_the_end_of_the_data_is_no_wait(tmp_path):
    ending = keras.callbacks.LambdaCallback(on_epoch_end=hang)
    seconds, _ = seconds_by_label(tmp_path, (arrays(4) for _ in range(30)), ending, shuffle=False)
    assert [label for label in seconds if "unfinished" in label] == []
