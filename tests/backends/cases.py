"""What works on JAX and PyTorch. `test_backends.py` runs this with TensorFlow hidden."""

import csv
import itertools
import json
import time
from importlib.metadata import version
from pathlib import Path

import keras
import numpy as np
import pytest
from array_cases import *  # noqa: F403
from frozen_models import *  # noqa: F403
from keras import layers
from packaging.version import Version

import keras_perfkit as kp
from keras_perfkit import cli
from keras_perfkit.engine import observer

IS_JAX = keras.backend.backend() == "jax"
only_on_jax = pytest.mark.skipif(not IS_JAX, reason="PyTorch does not compile")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(158, 3)).astype("float32")
Y = (X[:, :1] > 0).astype("float32")
IMAGES = RANDOM.normal(size=(8, 3, 6, 6)).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds = seconds

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


def mlp(width=8, **options):
    keras.utils.set_random_seed(0)
    parts = [keras.Input((3,)), layers.Dense(width, "relu", name="first")]
    parts += [layers.Dense(width, "relu", name="wide"), layers.Dense(1, name="last")]
    model = keras.Sequential(parts, name="mlp")
    model.compile("sgd", "mse", metrics=["mae"], **options)
    return model


def fit(model, *callbacks, data=None, **options):
    inputs = {"x": X, "y": Y, "batch_size": 4} if data is None else {"x": data}
    return model.fit(**inputs, **options, callbacks=list(callbacks), verbose=0).history


def assert_same_weights(actual, expected, atol=0.0):
    for ours, theirs in zip(actual.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0)


def monitored(folder, model, *callbacks, **options):
    monitor = kp.callbacks.PerfMonitor(folder, verbose=False)
    fit(model, *callbacks, monitor, **options)
    return monitor.report


@pytest.mark.parametrize("per_call", [1, 3])
def test_monitoring_counts_exactly_and_changes_nothing(per_call, tmp_path):
    options = {"epochs": 2, "validation_data": (X[:8], Y[:8])}
    plain = mlp(steps_per_execution=per_call)
    expected = fit(plain, **options)
    model = mlp(steps_per_execution=per_call)
    speed, memory = kp.callbacks.Throughput(), kp.callbacks.MemoryLogger(tmp_path / "memory", 30)
    monitor = kp.callbacks.PerfMonitor(tmp_path / "logs", verbose=False)
    history = fit(model, speed, memory, monitor, **options)
    assert_same_weights(model, plain)
    assert history["val_mae"] == expected["val_mae"]
    assert (speed.summary.steps, speed.summary.samples) == (80, 316)
    assert min(history["samples_per_second"]) > 0 < min(history["process_mib"])
    rows = list(csv.DictReader(Path(memory.run_dir, "memory.csv").read_text().splitlines()))
    assert len(rows) == 3
    report = kp.Report.load(tmp_path / "logs")
    assert report == monitor.report and report.steps_per_call == per_call
    assert report.environment.backend == ("JAX" if IS_JAX else "PyTorch")
    assert "TensorFlow" not in f"{report}{report.to_html()}"
    assert report.layers


def test_a_loader_that_hangs_and_raises_is_charged_for_it(tmp_path):
    def batches():
        yield from [(X[:4], Y[:4])] * 30
        time.sleep(1)
        raise OSError("timed out")

    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    with pytest.raises(OSError, match="timed out"):
        fit(mlp(), monitor, data=batches(), shuffle=False)
    seconds = {each.label: each.seconds for each in monitor.report.parts}
    assert seconds["input: the unfinished step"] >= 0.5


def test_an_error_of_the_validation_s_loader_ends_the_report(tmp_path):
    class Broken(Batches):
        def __getitem__(self, index):
            if index == 9:
                raise OSError("bad file")
            return super().__getitem__(index)

    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    with pytest.raises(OSError, match="bad file"):
        fit(mlp(), monitor, validation_data=Broken())
    assert monitor.report.error == "OSError: bad file"


def test_a_generator_of_unknown_length_is_counted():
    speed = kp.callbacks.Throughput()
    fit(mlp(), speed, data=(Batches()[index] for index in range(40)))
    assert (speed.summary.steps, speed.summary.samples) == (40, 158)


def test_a_slow_loader_is_named(tmp_path):
    report = monitored(tmp_path, mlp(), data=Batches(0.05))
    assert report.verdict == "input-bound"
    assert "workers" in report.advice[0].code
    assert [each.rule for each in report.findings] == ["pydataset-one-worker"]
    assert "kp.data" not in str(report)


def test_a_loader_that_pauses_outside_the_window_is_named(tmp_path):
    def shards():
        for index in range(60):
            time.sleep(0.5 * (index % 20 == 19))
            yield X[:4], Y[:4]

    assert monitored(tmp_path, mlp(), data=shards()).verdict == "input-bound"


@only_on_jax
def test_advice_against_overhead_suits_the_fit(tmp_path):
    endless = ((X[:4], Y[:4]) for _ in itertools.count())
    report = monitored(tmp_path, mlp(), data=endless, steps_per_epoch=70, epochs=30)
    assert {"steps_per_execution": 35} in [each.remedies for each in report.advice]
    report = monitored(tmp_path, mlp(jit_compile=False), epochs=4)
    assert [each.fix.split(";")[0] for each in report.findings] == ["model.jit_compile = True"]
    assert "jit_compile = True" in report.advice[0].code


def test_a_slow_callback_is_named(tmp_path):
    class Upload(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.05)

    report = monitored(tmp_path, mlp(), Upload())
    assert (report.verdict, "Upload.on_train_batch_end" in report.reason) == (
        "callback-bound",
        True,
    )


def test_a_costly_model_is_not_blamed_on_its_input(tmp_path):
    if IS_JAX and Version(version("jax")) < Version("0.10"):
        pytest.skip("its traces miss the time of ops that run on several threads")
    report = monitored(tmp_path, mlp(2000), epochs=3)
    assert report.step.compute_ms > report.step.total_ms / 2
    assert report.verdict in ("compute-bound", "optimizer-bound")
    assert report.layers[0].name == "wide"


@only_on_jax
def test_changing_shapes_are_named(tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), layers.GlobalAveragePooling1D(), mlp()])
    model.compile("sgd", "mse")
    batches = ((np.ones((4, 2 + index % 8, 3), "float32"), Y[:4]) for index in range(30))
    report = monitored(tmp_path, model, data=batches)
    assert (report.verdict, report.retracing.changing_shapes) == (
        "retracing",
        ("x: (4, 2 to 9, 3)",),
    )


def test_windows_hold_exact_steps_that_xprof_finds(tmp_path):
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    profiler = kp.callbacks.WindowedProfiler(tmp_path, 5, 3, every_n_steps=40)
    fit(mlp(256), profiler, data=Batches(0.03), epochs=2)
    assert [each.steps for each in profiler.summaries] == [[5, 6, 7], [45, 46, 47]]
    trace = profiler.summaries[1]
    assert trace.input_wait_share > 0.5 and kp.profiling.summarize(trace.path) == trace
    wide = next(each for each in trace.layers if each.name == "wide")
    assert min(wide.forward_ms, wide.backward_ms) > 0 and wide.flops == 3 * 2 * 4 * 256 * 256
    data, _ = xspace_to_tool_data([trace.path], "trace_viewer@", {"use_saved_result": False})
    assert {"train 45", "train 47"} <= {
        each.get("name") for each in json.loads(data)["traceEvents"]
    }


def test_ctrl_c_keeps_the_weights_and_the_next_fit_works(tmp_path, monkeypatch):
    notify = observer.Observers.notify

    def interrupt(self, event, *args):
        if event == "execution_ended" and args[0].steps.start == 12:
            raise KeyboardInterrupt
        return notify(self, event, *args)

    model, monitor = mlp(), kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(observer.Observers, "notify", interrupt)
        fit(model, monitor)
    assert monitor.report.error == "KeyboardInterrupt"
    assert int(model.optimizer.iterations.numpy()) == 13
    fit(model, monitor)
    assert (monitor.report.error, bool(monitor.report.traces)) == (None, True)


def test_a_loader_that_raises_leaves_a_report(tmp_path):
    def batches():
        yield from (Batches()[index] for index in range(20))
        raise KeyError("no such file")

    monitor = kp.callbacks.PerfMonitor(tmp_path, verbose=False)
    with pytest.raises(KeyError):
        fit(mlp(), monitor, data=batches())
    assert monitor.report.reason.startswith("`fit` raised KeyError")


def test_running_out_of_memory_leaves_advice(tmp_path):
    logger = kp.callbacks.MemoryLogger(tmp_path)
    greedy = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: keras.ops.convert_to_numpy(keras.ops.ones((2**23, 2**23)))
    )
    with pytest.warns(kp.PerfkitWarning, match="ran out of memory"), pytest.raises(RuntimeError):
        fit(mlp(), logger, greedy)
    assert Path(logger.run_dir, "out_of_memory.txt").is_file()


def test_conv_layers_train_as_keras_layers_do_and_load(tmp_path):
    def trained(*parts):
        model = keras.Sequential([keras.Input((3, 6, 6)), *parts, layers.Flatten()])
        model.set_weights([np.full(w.shape, 0.1) + np.arange(w.shape[-1]) for w in model.weights])
        model.compile("sgd", "mse")
        model.fit(IMAGES, np.ones((8, 1)), batch_size=4, shuffle=False, verbose=0)
        return model

    ours = trained(kp.layers.conv2d_bn(2, 3, activation="relu"))
    stock = [layers.Conv2D(2, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    assert_same_weights(ours, trained(*stock), atol=1e-5)
    ours.save(tmp_path / "model.keras")
    assert_same_weights(keras.models.load_model(tmp_path / "model.keras"), ours)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_audit_and_rewrites(is_frozen):
    def build():
        keras.utils.set_random_seed(0)
        conv = layers.Conv2D(5, 3, data_format="channels_first", bias_initializer="ones")
        norm = layers.BatchNormalization(axis=1, momentum=0.5)
        base = keras.Sequential([keras.Input((3, 6, 6)), conv, norm, layers.ReLU()])
        return keras.Sequential([keras.Input((3, 6, 6)), base, layers.Flatten(), layers.Dense(1)])

    model, optimized = build(), kp.optimize(build(), verbose=False)
    rules = {each.rule for each in kp.audit(model, (IMAGES, Y[:8]))}
    assert rules == {"conv-bias-before-batch-norm", *(["channels-first"] if IS_JAX else [])}
    assert kp.audit(optimized) == ()
    for each in (model, optimized):
        each.layers[0].layers[1].trainable = not is_frozen
        each.compile(keras.optimizers.SGD(0.005, 0.9, weight_decay=1.0), "mse")
        each.fit(IMAGES, Y[:8], epochs=2, shuffle=False, verbose=0)
    assert_same_weights(optimized, model, atol=1e-5)
    folded = kp.fold_batch_norm(optimized, verbose=False)
    assert not any(isinstance(each, layers.BatchNormalization) for each in folded.layers[0].layers)
    for each in (optimized, folded):
        np.testing.assert_allclose(
            each.predict_on_batch(IMAGES), model.predict_on_batch(IMAGES), atol=1e-4
        )


NEEDS_TENSORFLOW = {
    "fuse_steps": lambda: kp.fuse_steps(mlp()),
    "inspect_compilation": lambda: kp.inspect_compilation(mlp(), (X, Y)),
    "KerasLayer": lambda: kp.hub.KerasLayer("module"),
    "benchmark": lambda: kp.data.benchmark((X, Y)),
    "prepare": lambda: kp.distribute.prepare(mlp()),
    "SpeedTuner": lambda: kp.tuner.SpeedTuner(lambda hp: mlp()),
    "find_batch_size": lambda: kp.tuner.find_batch_size(mlp(), X, Y),
    "start_server": lambda: kp.profiling.start_server(1),
    "session_config": lambda: kp.session_config(),
    "PeriodicMetrics": lambda: kp.callbacks.PeriodicMetrics(),
    "scheme": lambda: kp.callbacks.PerfMonitor("ram://logs"),
}


@pytest.mark.parametrize("name", NEEDS_TENSORFLOW)
def test_what_needs_tensorflow_says_so_in_one_line(name):
    with pytest.raises((ImportError, RuntimeError, ValueError)) as raised:
        NEEDS_TENSORFLOW[name]()
    (line,) = str(raised.value).splitlines()
    assert name in line and "TensorFlow" in line


def test_configure_and_doctor(capsys):
    done = kp.configure(onednn=True, intra_op_threads=1, image_data_format="channels_last")
    assert done.applied == {"image_data_format": "channels_last"}
    assert set(done.not_applied.values()) == {"it needs Keras's TensorFlow backend"}
    assert cli.main(["doctor"]) == 0
    assert "other-backend" in capsys.readouterr().out


def test_accelerate_learns_the_same_and_says_what_it_left_out(capsys):
    model, plain = kp.accelerate(mlp()), mlp()
    assert fit(model, shuffle=False) == fit(plain, shuffle=False)
    assert_same_weights(model, plain)
    assert f"Left out on {'JAX' if IS_JAX else 'PyTorch'}: " in capsys.readouterr().out
    assert "TensorFlow" in kp.speedup_plan(model)["fuse_steps"].reason


@pytest.mark.skipif(IS_JAX, reason="JAX has no global stream")
def test_a_single_batch_leaves_pytorch_s_random_numbers_where_keras_does():
    import torch

    def outputs_of(change):
        keras.utils.set_random_seed(0)
        noise = layers.Lambda(lambda x: x + torch.rand(x.shape), output_shape=(3,))
        model = change(keras.Sequential([keras.Input((3,)), noise]))
        return [model.predict(X[:1], verbose=0) for _ in range(3)]

    np.testing.assert_array_equal(outputs_of(kp.accelerate), outputs_of(lambda model: model))
