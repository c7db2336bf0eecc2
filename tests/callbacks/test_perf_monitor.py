import gc
import itertools
import json
import time
from pathlib import Path
from unittest import mock

import keras
import pytest
import tensorflow as tf
from support import (
    Batches,
    RaiseAt,
    SlowBatches,
    dataset,
    fit,
    run_python,
    slow_dataset,
    slow_to_free,
    tiny_model,
)

import keras_perfkit as kp
from keras_perfkit.callbacks import PerfMonitor
from keras_perfkit.data.passes import untuned
from keras_perfkit.monitoring import watch


def test_writes_a_report_and_prints_a_summary(tmp_path, capsys):
    monitor = PerfMonitor(tmp_path)
    history = fit(tiny_model(), dataset(), monitor, epochs=2)
    report, folder = monitor.report, Path(monitor.run_dir)
    assert (report.error, report.throughput.steps, report.throughput.samples) == (None, 40, 160)
    assert report.traces[0].steps == [10, 11, 12, 13, 14]
    assert Path(report.traces[0].path).is_file()
    assert (folder / "memory.csv").is_file()
    assert json.loads((folder / "report.json").read_text())["format_version"] == 1
    assert kp.Report.load(folder) == report
    assert {"samples_per_second", "process_mib"} <= history.keys()
    printed = capsys.readouterr().out
    assert f"{report.throughput.samples_per_second:,.0f} samples/s" in printed
    assert monitor.run_dir in printed


def test_the_parts_add_up_from_the_call_to_the_return(tmp_path):
    def slow_to_start():
        time.sleep(0.5)  # Keras reads the first batches before it calls any hook.
        yield from itertools.cycle(Batches(80)[index] for index in range(20))

    def nap(seconds):
        return lambda *_: time.sleep(seconds)

    monitor, model = PerfMonitor(tmp_path, verbose=False), tiny_model()
    hooks = keras.callbacks.LambdaCallback(on_epoch_end=nap(0.1), on_train_end=nap(1))
    options = {"steps_per_epoch": 20, "validation_data": slow_dataset(0.1, samples=8)}
    started_at = time.perf_counter()
    fit(model, slow_to_start(), monitor, hooks, epochs=3, **options)
    seconds, report = time.perf_counter() - started_at, monitor.report
    parts = {each.label: each.seconds for each in report.parts}
    assert sum(parts.values()) == pytest.approx(report.run.total)
    # Only the last writing of the report is missing.
    assert 0.85 * seconds < report.run.total < seconds
    assert parts["rest"] < 0.01 * seconds
    least = {"preparing": 0.5, "validation": 0.5, "LambdaCallback.on_epoch_end": 0.3}
    assert [parts[name] >= least[name] for name in least] == [True] * 3
    assert parts["on_train_end"] >= 1
    assert {"compiling", "forward", "backward", "optimizer", "dispatch"} <= parts.keys()
    assert report.timeline[-1].step == 59
    assert Path(monitor.run_dir, "report.html").read_text().strip() == report.to_html()


def test_the_wait_for_the_first_batch_is_not_called_compiling(tmp_path):
    data = slow_dataset(0.1, samples=120).shuffle(30)
    report = diagnosed(tmp_path, tiny_model(), untuned(data))
    assert {each.label: each.seconds for each in report.parts}["preparing"] > 2.5


def test_a_later_callback_finds_the_report_when_training_ends(tmp_path):
    monitor, found = PerfMonitor(tmp_path, verbose=False), []
    read = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: found.append(monitor.report),
        on_train_end=lambda _: found.append(monitor.report == kp.Report.load(monitor.run_dir)),
    )
    fit(tiny_model(), dataset(), read, monitor)
    assert found == [None, True]


class Nap(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        time.sleep(0.05)


def diagnosed(folder, model, data, *callbacks, **options):
    monitor = PerfMonitor(folder, verbose=False)
    fit(model, data, *callbacks, monitor, **options)
    return monitor.report


@pytest.mark.parametrize(
    ("make_data", "steps_per_execution", "fix"),
    [
        (lambda: slow_dataset(0.05, samples=120), 1, "data.cache()"),
        (lambda: slow_dataset(0.05, samples=120), 5, "data.cache()"),
        (lambda: SlowBatches(120), 1, "data.workers"),
        (lambda: (SlowBatches(120)[index % 30] for index in itertools.count()), 1, "cProfile"),
    ],
)
def test_names_slow_input(make_data, steps_per_execution, fix, tmp_path):
    model, data = tiny_model(steps_per_execution=steps_per_execution), make_data()
    steps = 30 if fix == "cProfile" else None
    report = diagnosed(tmp_path, model, data, epochs=2, steps_per_epoch=steps)
    assert report.verdict == "input-bound"
    assert any(fix in each.code for each in report.advice)
    assert report.headroom == report.advice[0].gain > 1


def test_cache_is_not_advised_after_a_shuffle_or_a_repeat(tmp_path):
    data = slow_dataset(0.05).repeat()
    report = diagnosed(tmp_path, tiny_model(), data, steps_per_epoch=30, epochs=2)
    assert ("before repeat" in str(report), "data.cache()" in str(report)) == (True, False)


def test_a_loader_that_holds_the_gil_is_input(tmp_path):
    class Busy(Batches):
        def __getitem__(self, index):
            until = time.thread_time() + 0.03
            while time.thread_time() < until:
                pass
            return super().__getitem__(index)

    report = diagnosed(tmp_path, tiny_model(), Busy(120), epochs=3)
    assert report.verdict == "input-bound"
    assert report.step.input_ms > 2 * report.step.overhead_ms


def test_names_the_update_of_a_large_table(tmp_path):
    layers = [keras.layers.Embedding(300_000, 32), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    data = tf.data.Dataset.from_tensors((tf.ones((4, 3), "int32"), tf.ones((4, 1)))).repeat(40)
    report = diagnosed(tmp_path, model, untuned(data), epochs=4)
    seconds = {each.kind: each.seconds for each in report.parts}
    assert seconds["optimizer"] > 2 * (seconds["forward"] + seconds["dispatch"])
    assert (report.verdict, "optimizer's update" in report.reason) == ("optimizer-bound", True)


def of_all_pairs(wanted, given):
    return tf.reduce_mean(tf.sin(wanted - tf.transpose(given)))


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


@pytest.mark.parametrize("model_class", [keras.Sequential, OwnStep])
def test_names_a_slow_metric_beside_a_regularizer(tmp_path, model_class):
    model = model_class([keras.Input((2,)), keras.layers.Dense(1, kernel_regularizer="l2")])
    model.compile("sgd", "mse", metrics=[of_all_pairs])
    data = tf.data.Dataset.from_tensors((tf.ones((3000, 2)), tf.ones((3000, 1))))
    report = diagnosed(tmp_path, model, untuned(data.repeat(60)))
    assert report.verdict == "metrics-bound"
    stored = kp.profiling.summarize(report.traces[0].path, model=model)
    assert max(stored.phases, key=lambda each: each.share).name == "metrics"


def test_an_average_of_the_weights_is_no_metric(tmp_path):
    average = tf.Variable(tf.zeros((1000, 1000)))

    class Averaging(keras.Sequential):
        def train_step(self, batch):
            logs = super().train_step(batch)
            average.assign(tf.sin(tf.cos(average)) + self.weights[0])
            return logs

    model = Averaging([keras.Input((1000,)), keras.layers.Dense(1000)])
    model.compile("sgd", "mse", metrics=["mae"])
    data = tf.data.Dataset.from_tensors((tf.ones((1, 1000)), tf.ones((1, 1000))))
    (trace,) = diagnosed(tmp_path, model, data.repeat(20)).traces
    ms = {each.name: each.time_ms for each in trace.phases}
    assert ms["unattributed"] > ms["metrics"] > 0


def test_the_cast_of_a_float64_input_is_no_metric(tmp_path):
    pooling = keras.layers.AveragePooling1D(1, strides=10_000)
    model = keras.Sequential([keras.Input((250_000, 2)), pooling, keras.layers.Flatten()])
    model.add(keras.layers.Dense(1))
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((tf.ones((8, 250_000, 2), "float64"), tf.ones((8, 1))))
    (trace,) = diagnosed(tmp_path, model, data.repeat(20)).traces
    ms = {each.name: each.time_ms for each in trace.phases}
    assert ms["unattributed"] > ms["metrics"]


def test_names_validation_and_keeps_its_logs_in_larger_batches(tmp_path):
    names = {"validation_data": dataset(2000).rebatch(1)}
    report = diagnosed(tmp_path, tiny_model(), untuned(dataset()), epochs=3, **names)
    assert (report.verdict, "2,000 batches of 1" in report.reason) == ("validation-bound", True)
    (larger,) = (each for each in report.advice if "validation_batch_size" in each.remedies)
    assert (larger.side_effect, report.advice[-1].changes_learning) == (None, True)
    before = fit(tiny_model(), dataset(), **names)
    exec(larger.code, names)
    after = fit(tiny_model(), dataset(), validation_data=names["validation_data"])
    assert after["val_loss"] == pytest.approx(before["val_loss"], rel=1e-4)


def test_a_loader_that_traces_is_not_retracing(tmp_path):
    class Tracing(SlowBatches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return tf.function(lambda: 2 * tf.constant(x))().numpy(), y

    report = diagnosed(tmp_path, tiny_model(), Tracing(120))
    assert (report.verdict, report.retracing.count) == ("input-bound", 0)


def test_names_a_callback_that_is_slow_in_validation(tmp_path):
    upload = keras.callbacks.LambdaCallback(on_test_end=lambda logs: time.sleep(0.5))
    report = diagnosed(
        tmp_path, tiny_model(), dataset(), upload, epochs=2, validation_data=dataset(8)
    )
    assert (report.verdict, "on_test_end" in report.reason) == ("callback-bound", True)
    assert report.run.callbacks >= 1


def test_names_the_slow_callback(tmp_path):
    report = diagnosed(tmp_path, tiny_model(), dataset(160), Nap())
    assert (report.verdict, "Nap.on_batch_end" in report.reason) == ("callback-bound", True)
    assert report.step.callbacks_ms >= 50


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_names_the_changing_shape(steps_per_execution, tmp_path):
    layers = [keras.Input((None, 3)), keras.layers.Dense(8), keras.layers.GlobalMaxPooling1D()]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse", jit_compile=True, steps_per_execution=steps_per_execution)
    data = tf.data.Dataset.range(5, 35).map(lambda n: (tf.ones([4, n, 3]), tf.ones([4, 8])))
    report = diagnosed(tmp_path, model, data)
    shape = "x: (4, 5 to 34, 3)" if steps_per_execution == 1 else "x: (batch, any, 3)"
    assert (report.verdict, shape in report.reason) == ("retracing", True)
    assert report.headroom == report.advice[0].gain > 1.5


def test_a_step_that_is_made_anew_is_retracing(tmp_path):
    model = keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3) for _ in range(8))])
    model.compile("adam", "mse")
    anew = keras.callbacks.LambdaCallback(lambda *_: model.make_train_function(force=True))
    data = tf.data.Dataset.from_tensors((tf.ones((1, 3)), tf.ones((1, 3)))).repeat(8)
    report = diagnosed(tmp_path, model, untuned(data), anew, epochs=4)
    assert (report.verdict, report.retracing.count) == ("retracing", 3)
    assert "No batch changed its shape" in report.reason


def test_a_slow_start_of_each_epoch_is_not_called_dispatch(tmp_path):
    class Reshuffling(Batches):
        def on_epoch_begin(self):
            time.sleep(0.8)

    report = diagnosed(tmp_path, tiny_model(), Reshuffling(80), epochs=3)
    assert (report.verdict, "on_epoch_begin" in report.reason) == ("epoch-start-bound", True)
    assert sum(each.seconds for each in report.parts if each.kind == "between epochs") >= 2


def test_a_pause_at_every_change_of_epochs_is_named(tmp_path):
    report = diagnosed(tmp_path, tiny_model(), slow_to_free(2.0), epochs=3)
    assert (report.verdict, "TensorFlow's pause" in report.reason) == ("epoch-start-bound", True)
    assert report.step.overhead_ms < 1000 / 20 / 2  # Half the pause's share of a step.


def test_the_last_pause_is_among_the_parts(tmp_path):
    monitor, model, data = PerfMonitor(tmp_path, verbose=False), tiny_model(), slow_to_free(2.0)
    started_at = time.perf_counter()
    model.fit(data, callbacks=[monitor], verbose=0, shuffle=False)
    seconds = time.perf_counter() - started_at
    parts = {each.label: each.seconds for each in monitor.report.parts}
    assert parts["rest: TensorFlow's pause"] >= 2
    assert monitor.report.verdict != "epoch-start-bound"
    assert sum(parts.values()) > seconds - 1.5


@pytest.mark.parametrize(("num_steps", "traced"), [(None, [10]), (3, [10, 11, 12])])
def test_slow_steps_shorten_the_window_unless_its_length_is_given(tmp_path, num_steps, traced):
    steps = itertools.count()

    def wait(x):
        time.sleep(0.11 * (next(steps) in range(10, 13)))
        return x

    def slowly(x):
        return tf.ensure_shape(tf.numpy_function(wait, [x], x.dtype), x.shape)

    slow = keras.layers.Lambda(slowly, output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), slow, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    monitor = PerfMonitor(tmp_path, num_steps=num_steps, verbose=False)
    model.fit(dataset(), callbacks=[monitor], verbose=0, shuffle=False)
    assert monitor.report.traces[0].steps == traced


@pytest.mark.parametrize(("steps", "epochs"), [(None, 3), (3, 4)])
def test_the_pause_after_each_validation_is_named_too(tmp_path, steps, epochs):
    options = {"epochs": epochs, "validation_data": slow_to_free(1.0), "validation_steps": steps}
    report = diagnosed(tmp_path, tiny_model(), untuned(dataset()), **options)
    between = {each.name: each.seconds for each in report.parts if each.kind == "between epochs"}
    assert between["TensorFlow's pause"] > 2.5
    assert between.get("", 0) < 1


def test_work_in_the_operating_system_is_told_from_the_rest(tmp_path):
    room = bytearray(64 * 2**20)

    def system_share(work):
        hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: work())
        with mock.patch.object(watch, "diagnose", wraps=watch.diagnose) as diagnose:
            fit(tiny_model(), dataset(), hook, PerfMonitor(tmp_path), epochs=3)
        return diagnose.call_args.args[0].times.system_share

    with open("/dev/zero", "rb", buffering=0) as zeros:
        reading = system_share(lambda: [zeros.readinto(room) for _ in range(8)])
    assert reading > 0.5 > system_share(lambda: sum(range(2 * 10**6)))


def test_a_buffer_that_fills_in_each_epoch_is_named(tmp_path):
    report = diagnosed(tmp_path, tiny_model(), slow_dataset(0.04).shuffle(20), epochs=4)
    assert (report.verdict, "first batch" in report.reason) == ("epoch-start-bound", True)


def test_the_monitor_keeps_no_iterator(tmp_path):
    closed = []

    def endless():
        try:
            yield from itertools.cycle(list(dataset()))
        finally:
            closed.append(True)

    data = tf.data.Dataset.from_generator(endless, output_signature=dataset().element_spec)
    monitor = PerfMonitor(tmp_path, try_fusing=False, verbose=False)
    fit(tiny_model(), untuned(data), monitor, steps_per_epoch=20)
    gc.collect()
    assert closed


def test_the_exchange_between_one_machine_s_replicas_is_overhead(tmp_path):
    run_python(f"""
        from support import *
        with mirrored_on_two_cpus().scope():
            model = tiny_model()
        monitor = kp.callbacks.PerfMonitor({str(tmp_path)!r}, verbose=False)
        fit(model, dataset().repeat(), monitor, epochs=2, steps_per_epoch=1500)
        report = monitor.report
        assert report.verdict == "overhead-bound", report.reason
        assert any("one device" in each.title for each in report.advice)
    """)


def test_too_few_steps_are_inconclusive(tmp_path):
    report = diagnosed(tmp_path, tiny_model(), dataset(60))
    assert (report.verdict, report.headroom, report.advice) == ("inconclusive", None, ())
    assert ("too short" in report.reason, "compiling" in report.reason) == (True, True)


def test_killed_run_leaves_a_draft(tmp_path):
    code = """
        import os, sys
        from support import *

        kill = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(os.getpid(), 9))
        fit(tiny_model(), dataset(), kp.callbacks.PerfMonitor(sys.argv[1]), kill)
    """
    run_python(code, tmp_path, expect=-9)
    report = kp.Report.load(tmp_path)
    assert (report.is_final, "was killed" in str(report)) == (False, True)


@pytest.mark.parametrize(("fused", "first_traced"), [(False, 15), (True, 13)])
def test_window_moves_past_warm_up(fused, first_traced, tmp_path):
    model = kp.fuse_steps(tiny_model()) if fused else tiny_model()
    monitor = PerfMonitor(tmp_path, num_steps=5)
    fit(model, dataset(50), monitor, epochs=2)  # Step 12, the short batch, compiles anew.
    (trace,) = monitor.report.traces
    assert (trace.steps[0], trace.holds_warm_up) == (first_traced, False)
    assert len(list(tmp_path.rglob("*.xplane.pb"))) == 1


def test_window_moves_past_a_long_validation(tmp_path):
    report = diagnosed(tmp_path, tiny_model(), dataset(48), epochs=3, validation_data=dataset())
    assert [each.steps for each in report.traces] == [[12, 13, 14, 15, 16]]
    assert len(list(tmp_path.rglob("*.xplane.pb"))) == 1


def test_says_when_nothing_was_traced(tmp_path, capsys):
    with pytest.warns(kp.PerfkitWarning, match="all of them warm-up"):
        fit(kp.fuse_steps(tiny_model()), dataset(), PerfMonitor(tmp_path))
    assert "no steps were traced" in capsys.readouterr().out


def test_interrupted_run_leaves_a_report(tmp_path, capsys):
    monitor = PerfMonitor(tmp_path, verbose=False)
    with pytest.raises(KeyboardInterrupt):
        fit(tiny_model(), dataset(), monitor, RaiseAt(3, KeyboardInterrupt()))
    report = kp.Report.load(monitor.run_dir)
    assert (report.error, report.throughput.steps) == ("KeyboardInterrupt", 4)
    assert report.reason.startswith("`fit` raised KeyboardInterrupt after 4 steps.")
    assert "KeyboardInterrupt" in Path(monitor.run_dir, "report.html").read_text()
    assert capsys.readouterr().out == ""


def test_everything_works_under_mirrored_strategy(tmp_path):
    code = """
        import sys
        import keras_perfkit as kp
        from support import *

        with mirrored_on_two_cpus().scope():
            model, plain = kp.fuse_steps(tiny_model(metrics=[UpdateCounter()])), tiny_model()
        monitor = kp.callbacks.PerfMonitor(sys.argv[1], num_steps=5)
        with our_warnings() as warned:
            history = fit(model, dataset(78), monitor, kp.callbacks.PeriodicMetrics(10), epochs=2)
        fit(plain, dataset(78), epochs=2)
        assert_same_weights(model, plain)
        assert ["runs under MirroredStrategy" in text for text in warned] == [True], warned
        assert history["updates"] == [4, 4], history
        assert (monitor.report.throughput.steps, monitor.report.throughput.samples) == (40, 156)
        assert monitor.report.traces[0].steps == [10, 11, 12, 13, 14]
        assert 0 < monitor.report.traces[0].input_wait_share < 1
    """
    run_python(code, tmp_path)
