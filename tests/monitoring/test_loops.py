"""A loop of short fits is one run, and memory is followed by epoch and by call."""

import gc
import sys
import time
import weakref

import keras
import numpy as np
import pytest
from support import (
    RaiseAt,
    arrays,
    dataset,
    fit,
    our_warnings,
    run_python,
    slow_dataset,
    tiny_model,
)

import keras_perfkit as kp
from keras_perfkit.callbacks import MemoryLogger, PerfMonitor
from keras_perfkit.monitoring import loops, prediction_loops

MIB = 2**20


@pytest.fixture(autouse=True)
def no_earlier_loops():
    """One of them would have `predict` timed from the first call on."""
    loops._loops.clear()
    prediction_loops._loops.clear()
    gc.collect()


def folders(log_dir):
    return len(list(log_dir.iterdir()))


def test_a_loop_has_one_folder_one_verdict_and_no_warning(tmp_path, capsys):
    model, (x, y) = tiny_model(), arrays(1)
    with our_warnings() as warned:
        for _ in range(20):
            model.predict(x, verbose=0)
            monitor = PerfMonitor(tmp_path)
            model.fit(x, y, verbose=0, callbacks=[monitor])
            time.sleep(0.01)
    report, printed = monitor.report, capsys.readouterr().out
    assert (folders(tmp_path), warned) == (1, [])
    assert (report.verdict, report.calls, report.throughput.steps) == ("short-calls", 20, 20)
    assert "20 calls of `fit`, and at least 18 of the others" in report.reason
    assert "kp.accelerate()" in report.advice[0].code
    seconds = {each.kind: each.seconds for each in report.parts}
    assert (seconds["between calls"] >= 0.19, seconds["predicting"] > 0) == (True, True)
    assert (report.timeline[-1].step, report.traces[0].steps) == (19, [0])
    assert kp.Report.load(monitor.run_dir) == report
    assert (printed.count("inconclusive"), printed.count("short-calls")) == (1, 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda call: {"batch_size": 4}, 1),
        (lambda call: {"batch_size": 4, "epochs": 2}, 2),
        (lambda call: {"batch_size": 4 - call}, 2),
        (lambda call: {"batch_size": 4, "epochs": 1 + 2 * call}, 2),
        (lambda call: {"batch_size": 4, "epochs": 1 + call, "initial_epoch": call}, 1),
    ],
)
def test_whole_epochs_join_only_one_at_a_time_and_if_nothing_changes(options, expected, tmp_path):
    model, monitor = tiny_model(), PerfMonitor(tmp_path, verbose=False)
    for call in range(2):
        model.fit(*arrays(), verbose=0, callbacks=[monitor], **options(call))
    assert folders(tmp_path) == expected


def test_the_work_of_an_evaluate_between_calls_is_not_their_start(tmp_path):
    model, monitor = tiny_model(), PerfMonitor(tmp_path, verbose=False)
    for _ in range(8):
        fit(model, dataset(16), monitor)
        model.evaluate(slow_dataset(0.03), verbose=0)
    report = monitor.report
    seconds = {each.label: each.seconds for each in report.parts}
    assert seconds["predicting: its batches"] >= 6 * 15 * 0.03
    assert (report.verdict, "ran 120 batches" in report.reason) == ("validation-bound", True)
    assert not any("train_on_batch" in each.code for each in report.advice)


def test_a_loop_of_predict_alone_is_judged(tmp_path, capsys):
    model, (x, _) = tiny_model(), arrays(1)
    for call in range(14):
        monitor = PerfMonitor(tmp_path)
        outputs = model.predict(x, verbose=0, callbacks=[monitor])
        assert (monitor.report is None) == (call < 9)
    report = monitor.report
    assert (report.verdict, report.calls, folders(tmp_path)) == ("short-calls", 12, 1)
    assert [each.code.split("(")[0] for each in report.advice] == [
        "kp.accelerate",
        "outputs = model.predict_on_batch",
    ]
    assert kp.Report.load(monitor.run_dir) == report
    assert capsys.readouterr().out.count("short-calls") == 1
    np.testing.assert_array_equal(outputs, model.predict(x, verbose=0))


def test_a_predict_in_a_loop_of_fits_has_no_report_of_its_own(tmp_path):
    model, (x, y), monitor = tiny_model(), arrays(1), PerfMonitor(tmp_path, verbose=False)
    for _ in range(12):
        model.predict(x, verbose=0, callbacks=[monitor])
        model.fit(x, y, verbose=0, callbacks=[monitor])
    assert (monitor.report.calls, folders(tmp_path)) == (12, 1)


def test_a_fit_that_ends_inside_the_window_gives_no_warning(tmp_path):
    with our_warnings() as warned:
        fit(tiny_model(), dataset(48), PerfMonitor(tmp_path, verbose=False))
    assert warned == []


def test_an_error_ends_the_loop(tmp_path):
    model, monitor, reports = tiny_model(), PerfMonitor(tmp_path, verbose=False), []
    for others in ([], [], [RaiseAt(0, KeyError())], []):
        try:
            fit(model, dataset(4), monitor, *others)
        except KeyError:
            reports.append(kp.Report.load(monitor.run_dir))
    assert ([(each.calls, each.error) for each in reports], folders(tmp_path)) == (
        [(3, "KeyError")],
        2,
    )


def test_a_loop_keeps_neither_its_model_nor_its_data(tmp_path):
    model, data, monitor = tiny_model(), dataset(4), PerfMonitor(tmp_path, verbose=False)
    for _ in range(3):
        fit(model, data, monitor)
    left = [weakref.ref(model), weakref.ref(data)]
    monitor.set_model(tiny_model())
    del model, data
    gc.collect()
    assert [each() for each in left] == [None, None]
    assert monitor.report.calls == 3


def test_a_new_model_for_each_call_is_retracing(tmp_path):
    monitor = PerfMonitor(tmp_path, verbose=False)
    for _ in range(10):
        fit(tiny_model(optimizer="adam"), dataset(4), monitor)
    assert (monitor.report.verdict, folders(tmp_path)) == ("retracing", 1)
    assert "Build one model" in monitor.report.advice[0].title


def test_a_compile_for_each_call_is_retracing(tmp_path):
    model, monitor = tiny_model(), PerfMonitor(tmp_path, verbose=False)
    for _ in range(10):
        model.compile("adam", "mse")
        fit(model, dataset(4), monitor)
    assert (monitor.report.verdict, folders(tmp_path)) == ("retracing", 1)
    assert "Compile once" in monitor.report.advice[0].title


class SlowToTrace(keras.layers.Layer):
    def call(self, x):
        time.sleep(0.1)
        return x


def test_the_folds_of_a_cross_validation_are_one_run_from_the_third_on(tmp_path):
    monitor = PerfMonitor(tmp_path, verbose=False)
    train, validation = dataset(), dataset(8)
    for _ in range(8):
        model = tiny_model(SlowToTrace, optimizer="adam")
        fit(model, train, monitor, epochs=2, validation_data=validation)
        model.evaluate(validation, verbose=0)
    report = monitor.report
    assert (report.verdict, report.calls, folders(tmp_path)) == ("retracing", 6, 3)
    assert "A loop trained 6 models" in report.reason


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda call: {}, 3),
        (lambda call: {"batch_size": 4 - call % 2}, 5),
        (lambda call: {"callbacks": [keras.callbacks.TerminateOnNaN()] * (call % 2)}, 5),
    ],
)
def test_brief_calls_join_if_they_are_alike(options, expected, tmp_path):
    model, monitor = tiny_model(), PerfMonitor(tmp_path, verbose=False)
    for call in range(5):
        given = {"batch_size": 4, "callbacks": [], **options(call)}
        given["callbacks"].append(monitor)
        model.fit(*arrays(), epochs=2, verbose=0, **given)
    assert folders(tmp_path) == expected


@pytest.mark.parametrize(
    "trial",
    [
        lambda n: (tiny_model(lambda: keras.layers.Activation(["relu", "tanh"][n % 2])), dataset()),
        lambda n: (tiny_model(lambda: keras.layers.Dropout(0.1 + n / 10)), dataset()),
        lambda n: (tiny_model(optimizer=keras.optimizers.SGD(0.1**n)), dataset()),
        lambda n: (tiny_model(), dataset().rebatch(4 - n % 2)),
    ],
)
def test_the_trials_of_a_search_keep_a_report_each(trial, tmp_path):
    monitor = PerfMonitor(tmp_path, verbose=False)
    for count in range(4):
        fit(*trial(count), monitor, epochs=2)
    assert folders(tmp_path) == 4


def test_a_search_of_very_short_trials_is_not_told_to_keep_one_model(tmp_path):
    monitor = PerfMonitor(tmp_path, verbose=False)
    for count in range(8):
        model = tiny_model(optimizer=keras.optimizers.Adam(0.1**count))
        fit(model, dataset(4), monitor)
    assert monitor.report.verdict == "retracing"
    assert [each.title for each in monitor.report.advice if "one model" in each.title] == []


def test_long_calls_keep_a_report_each(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_perfkit.monitoring.loops._SECONDS_OF_A_BRIEF_CALL", 0.05)
    model, monitor = tiny_model(), PerfMonitor(tmp_path, verbose=False)
    slow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.03))
    for _ in range(5):
        model.fit(*arrays(), 4, epochs=2, verbose=0, callbacks=[monitor, slow])
    assert folders(tmp_path) == 5


def test_a_new_model_s_first_predict_counts_as_tracing(tmp_path):
    monitor, (x, y) = PerfMonitor(tmp_path, verbose=False), arrays(4)
    for _ in range(4):
        model = tiny_model()
        model.fit(x, y, verbose=0, callbacks=[monitor])
        model.predict(x, verbose=0)
    assert {each.kind for each in monitor.report.parts} & {"predicting", "retracing"} == {
        "retracing"
    }


def test_the_last_calls_are_written_and_printed_at_exit(tmp_path):
    code = """
        import sys
        from support import *

        model = tiny_model()
        for _ in range(11):
            fit(model, dataset(4), kp.callbacks.PerfMonitor(sys.argv[1]))
    """
    assert "in 11 calls" in run_python(code, tmp_path)
    assert kp.Report.load(tmp_path).calls == 11


def leaking():
    kept = []
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(np.ones(4 * MIB)))


def test_growth_by_epoch_says_when_memory_runs_out(tmp_path):
    monitor = PerfMonitor(tmp_path, verbose=False)
    with pytest.warns(kp.PerfkitWarning, match="in each epoch.*runs out in about"):
        fit(tiny_model(), dataset(8), leaking(), monitor, epochs=20)
    growth = monitor.report.memory_growth
    assert growth.bytes_per_unit == pytest.approx(32 * MIB, rel=0.5)
    assert growth.seconds_until_limit > 0


@pytest.mark.skipif(sys.platform != "linux", reason="others do not tell a map's pages apart")
def test_reading_through_a_memory_map_is_no_growth(tmp_path):
    mapped = np.memmap(tmp_path / "zeros", "uint8", "w+", shape=(14, 16 * MIB))
    read = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: mapped[epoch].sum())
    monitor = PerfMonitor(tmp_path / "logs", verbose=False)
    fit(tiny_model(), dataset(8), read, monitor, epochs=14)
    assert monitor.report.memory_growth is None


@pytest.mark.parametrize("cls", [PerfMonitor, MemoryLogger])
def test_growth_by_call_is_named_once(cls, tmp_path):
    model, leak = tiny_model(), leaking()
    with our_warnings() as warned:
        for _ in range(20):
            callback = cls(tmp_path)
            callback.verbose = False
            fit(model, dataset(8), leak, callback)
    assert ["in each call" in each for each in warned] == [True]
