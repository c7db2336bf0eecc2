import time
from pathlib import Path

import keras
import pytest
from support import dataset, slow_dataset, slow_to_free, tiny_model

import keras_perfkit as kp
from keras_perfkit.monitoring import early_verdict, reporter


class Slow(keras.callbacks.Callback):
    """Stops a run of hours after 80 steps, and keeps what was on disk by then."""

    def __init__(self, monitor):
        super().__init__()
        self.monitor = monitor

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.04)
        if batch == 79:
            self.draft = kp.Report.load(self.monitor.run_dir)
            self.page = Path(self.monitor.run_dir, "report.html").read_text()
            self.model.stop_training = True


def on_screen(printed):
    """What a terminal shows, for output in which only carriage returns move the cursor."""
    lines = []
    for written in printed.replace("\b", "").split("\n"):
        line = ""
        for piece in written.split("\r"):
            line = piece + line[len(piece) :]
        lines.append(line)
    return lines


@pytest.fixture(autouse=True)
def quick_drafts(monkeypatch):
    monkeypatch.setattr(reporter, "_DRAFT_SECONDS", (0.3, 0.3))
    monkeypatch.setattr(early_verdict, "_SECONDS_OF_AGREEMENT", 0.2)


@pytest.mark.parametrize(("epochs", "notices"), [(10_000, 1), (1, 0)])
def test_a_long_fit_says_its_verdict_once_and_keeps_the_page(epochs, notices, tmp_path, capsys):
    monitor = kp.callbacks.PerfMonitor(tmp_path)
    slow = Slow(monitor)
    tiny_model().fit(dataset(400), epochs=epochs, callbacks=[slow, monitor], verbose=1)
    printed = capsys.readouterr().out
    assert (printed.count("Time left"), printed.count("Kept in")) == (notices, notices)
    assert (slow.draft.is_final, monitor.report.seconds_left) == (False, None)
    assert slow.draft.seconds_left >= 0.04 * (100 * epochs - 80)
    assert "Time left" in slow.page
    if notices:
        early, _, later = printed.partition("Kept in")
        assert any(line.startswith("tiny: callback-bound") for line in on_screen(early))
        # Backspaces before the bar's first new line would eat the notice in a notebook.
        assert "\b" not in later[: later.index("/100")]


class Drafted(keras.callbacks.Callback):
    """Keeps what is on disk at one call of a hook, and ends the `fit` there."""

    def __init__(self, monitor, hook, batch):
        super().__init__()

        def look(index, logs=None):
            if index == batch:
                raise InterruptedError(kp.Report.load(monitor.run_dir))

        setattr(self, hook, look)


def draft_of(folder, data, hook, batch, **options):
    monitor = kp.callbacks.PerfMonitor(folder)
    with pytest.raises(InterruptedError) as raised:
        callbacks = [Drafted(monitor, hook, batch), monitor]
        tiny_model().fit(data, callbacks=callbacks, verbose=0, **options)
    return raised.value.args[0]


@pytest.mark.parametrize(("frequency", "validations"), [(1, 100), ([1, 50, 200], 2)])
def test_a_long_first_validation_is_judged_while_it_runs(frequency, validations, tmp_path, capsys):
    options = {"validation_data": slow_dataset(0.03, 4000), "validation_freq": frequency}
    draft = draft_of(tmp_path, dataset(160), "on_test_batch_begin", 60, epochs=100, **options)
    assert (draft.verdict, draft.is_final) == ("validation-bound", False)
    assert 0.027 * (1000 * validations - 60) <= draft.seconds_left <= 0.3 * 1000 * validations
    assert "validation-bound" in capsys.readouterr().out.partition("Kept in")[0]


def test_the_wait_for_a_filling_cache_is_expected_in_one_epoch(tmp_path):
    def seconds_of_waiting(data):
        draft = draft_of(tmp_path, data, "on_train_batch_begin", 60, epochs=4)
        return draft.seconds_left, "A cache is filling" in draft.reason

    loaded = slow_dataset(0.06, 400)
    (cached, is_said), (plain, is_said_too) = map(seconds_of_waiting, (loaded.cache(), loaded))
    assert (cached < 0.06 * 300 <= plain, is_said, is_said_too) == (True, True, False)


def test_the_validation_s_cache_is_filled_once(tmp_path):
    validation = slow_dataset(0.03, 400).cache()
    options = {"epochs": 100, "validation_data": validation}
    draft = draft_of(tmp_path, dataset(160), "on_test_batch_begin", 60, **options)
    assert draft.seconds_left < 0.03 * 100 * 100 / 2
    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    tiny_model().fit(dataset(160), callbacks=[monitor], verbose=0, **options | {"epochs": 3})
    seconds = {each.label: each.seconds for each in monitor.report.parts}
    assert seconds["first epoch: filling the validation's cache"] >= 2 > seconds["validation"]


def test_no_verdict_is_printed_while_the_wait_may_be_on_either_side_of_a_cache(tmp_path, capsys):
    data = slow_dataset(0.03, 40_000).cache().map(lambda x, y: (2 * x, y))
    draft_of(tmp_path, data, "on_train_batch_begin", 60, epochs=20)
    assert "Kept in" not in capsys.readouterr().out


def test_a_draft_keeps_no_iterator_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(reporter, "_DRAFT_SECONDS", (0, 0))
    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    tiny_model().fit(slow_to_free(0.5, 40), epochs=3, callbacks=[monitor], verbose=0)
    seconds = {each.label: each.seconds for each in monitor.report.parts}
    assert seconds["between epochs: TensorFlow's pause"] >= 1
