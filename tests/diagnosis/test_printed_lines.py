"""Runs every line of advice, and then the `fit` that it was meant for."""

import ast
import functools
import inspect
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from diagnosis.figures import (
    changed,
    evidence,
    with_hook,
    with_part,
    with_retracing,
    with_validation,
)
from support import ROOT, Batches, arrays, assert_same_weights, dataset, generator, tiny_model

import keras_perfkit as kp
from keras_perfkit.diagnosis.verdict import diagnose
from keras_perfkit.evidence.circumstances import Validation
from keras_perfkit.records.diagnosis import Advice
from keras_perfkit.records.findings import Finding
from keras_perfkit.records.parts import CALL_BATCHES

EPOCHS = 3


def broken(*rules):
    return tuple(Finding(each, "info", "step", "", "pass") for each in rules)


def input_bound(kind, cpu_ms=0.0, **setup):
    found = evidence(wait=50, cpu=0.2, data_kind=kind, epoch_steps=100, **setup)
    return changed(found, "times", loader_ms=50, loader_cpu_ms=cpu_ms)


def slow_starts(kind):
    found = evidence(data_kind=kind, epoch_steps=4, may_keep_workers=True)
    return with_part(changed(found, "counts", steps=40), "between epochs", 50)


def slow_validation(kind, **setup):
    setup = Validation(data_kind=kind, batch_size=1, **setup)
    found = evidence(compute=0.1, data_kind=kind, batch_size=4)
    return with_validation(found, 90, 9000 if setup.may_grow else 90, setup)


def slow_callback(name, **setup):
    return with_hook(evidence(data_kind="arrays", **setup), 50, name, "on_train_batch_end")


def slow_copies(kind):
    found = evidence(compute=2, overhead=8, has_gpu=True, data_kind=kind)
    return changed(found, "trace", copy_share=0.7)


def cases():
    overhead = {"compute": 1, "overhead": 9, "batch_size": 4}
    yield evidence(**overhead, data_kind="arrays", runs_eagerly=True, draws_seeded_numbers=True)
    yield evidence(**overhead, is_mirrored=True)
    yield evidence(**overhead, unknown_callbacks=("Logger",))
    yield evidence(**overhead, backend="JAX", uses_xla=True, epoch_steps=4)
    yield evidence(**overhead, backend="JAX", runs_eagerly=True)
    yield evidence(phases={"optimizer": 1.0})
    yield evidence(phases={"metrics": 1.0}, on_offer={"periodic_metrics"})
    yield evidence(phases={"metrics": 1.0}, backend="JAX")
    yield evidence(on_offer={"mixed_precision"}, findings=broken("no-mixed-precision", "float64"))
    yield input_bound("tf.data")
    yield input_bound("tf.data", cache_goes_before="shuffle")
    yield input_bound("generator")
    yield input_bound("DataLoader", may_add_workers=True)
    yield input_bound("PyDataset", may_add_workers=True)
    yield input_bound("PyDataset", cpu_ms=50, cores=8, may_add_workers=True)
    yield from map(slow_starts, ("tf.data", "PyDataset", "DataLoader"))
    yield from map(slow_copies, ("tf.data", "DataLoader"))
    yield slow_validation("arrays", may_grow=True)
    yield slow_validation("tf.data", may_grow=True)
    yield slow_validation("tf.data", may_cache=True)
    yield slow_validation("PyDataset", may_cache=True, may_differ=True)
    yield from map(slow_callback, ("LambdaCallback", "ProgbarLogger", "TensorBoard"))
    saving = {"batch_callbacks": ("ModelCheckpoint",), "steps_between_callbacks": 2}
    yield slow_callback("ModelCheckpoint", **saving)
    yield with_retracing(evidence(uses_xla=True), 100)
    yield with_retracing(evidence(), 100, shapes=())
    yield changed(with_retracing(evidence(), 100, shapes=()), "counts", models=100)
    yield with_part(evidence(backend="JAX"), "compiling", 100)
    loop = changed(evidence(data_kind="arrays"), "counts", calls=1000, inferences=1000)
    yield with_part(loop, "starting calls", 100)
    for kind in ("arrays", "tf.data"):
        loop = changed(evidence(data_kind=kind), "counts", calls=9, inference_batches=900)
        yield with_part(loop, "predicting", 100, CALL_BATCHES)


def lines():
    found = {}
    for case in cases():
        for advice in diagnose(case).advice:
            found.setdefault(advice.code, (advice, case.circumstances.data_kind))
    return list(found.values())


def arguments_for(kind, folder):
    x, y = arrays(16)
    data = {"tf.data": dataset, "PyDataset": Batches, "generator": generator}.get(kind, arrays)
    checkpoint = keras.callbacks.ModelCheckpoint(
        folder / "{batch}.weights.h5", save_weights_only=True
    )
    checkpoint.save_freq = 2
    return {
        **({"x": x, "y": y, "batch_size": 4} if kind == "arrays" else {"data": data(16)}),
        "validation_data": arrays(10) if kind in ("arrays", "generator") else data(10),
        "callbacks": [checkpoint, keras.callbacks.LambdaCallback()],
        "epochs": 1 if kind == "generator" else EPOCHS,
        "verbose": 0,
    }


def trained(names):
    keys = inspect.signature(keras.Model.fit).parameters
    arguments = {"x": names.get("data"), **{key: names[key] for key in keys if key in names}}
    return names["model"].fit(**arguments, shuffle=False).history


@pytest.mark.parametrize(
    ("advice", "kind"), lines(), ids=lambda each: getattr(each, "code", "")[:30]
)
def test_a_line_runs_and_an_exact_one_keeps_the_result(advice, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, plain = tiny_model(metrics=["mae"]), tiny_model(metrics=["mae"])
    names = {"kp": kp, "keras": keras, "tf": tf, "np": np, "model": model}
    if kind == "DataLoader":
        torch = pytest.importorskip("torch")
        loader = torch.utils.data.DataLoader(list(zip(*arrays(16), strict=True)), 4)
        loader.num_workers = int("persistent" in advice.code)
        exec(advice.code, names := {**names, "data": loader})
        assert len(list(names["data"])) == 4
        return
    # These set the whole process, and have tests of their own in a fresh one.
    monkeypatch.setattr(kp, "accelerate", functools.partial(kp.accelerate, model))
    monkeypatch.setattr(kp, "configure", lambda mixed_precision: None)
    if "import jax" in advice.code:
        monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(config=SimpleNamespace(update=min)))
    names |= arguments_for(kind, tmp_path)
    exec(advice.code, names)
    if "/GPU:0" in advice.code:
        return  # It can be built without a GPU, but not read.
    history = trained(names)
    assert "val_loss" in history
    if not (advice.side_effect or advice.changes_learning or kind == "generator"):
        expected = trained({"model": plain, **arguments_for(kind, tmp_path)})
        assert history == {name: pytest.approx(logs, rel=1e-4) for name, logs in expected.items()}
        assert_same_weights(model, plain)


def test_the_cases_reach_all_advice(monkeypatch):
    made, own = set(), Advice.__init__

    def note(self, *args, **kwargs):
        caller = sys._getframe(1)
        made.add((caller.f_code.co_filename, caller.f_lineno))
        own(self, *args, **kwargs)

    monkeypatch.setattr(Advice, "__init__", note)
    assert all("..." not in advice.code for advice, _ in lines())
    written = {
        (str(file), node.lineno)
        for file in (ROOT / "keras_perfkit").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Advice"
    }
    assert written - made == set()
