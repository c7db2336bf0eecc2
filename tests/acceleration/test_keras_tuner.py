"""An ordinary keras-tuner search under `keras-perfkit run`, beside the same in plain Keras."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, run_python


def results_in(output):
    return {name: float(loss) for name, loss in re.findall(r"^Result of (.*) = (.*)", output, re.M)}


def test_a_search_has_the_same_trials_and_best_checkpoint(tmp_path, monkeypatch, capsys):
    draw = np.random.default_rng(0).integers
    files = {
        "images-idx3": draw(256, size=16 + 256 * 28 * 28, dtype="uint8"),
        "labels-idx1": draw(10, size=8 + 256, dtype="uint8"),
    }
    for name, content in files.items():
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = __import__("keras_tuner_search")
    script.main("random", trials=2, samples=256, epochs=2)
    plain = results_in(capsys.readouterr().out)

    options = ["--trials=2", "--samples=256", "--epochs=2"]
    command = [sys.executable, "-m", "keras_perfkit", "run", script.__file__, *options]
    ours = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(plain) == 3
    assert results_in(ours.stdout) == pytest.approx(plain, abs=1e-4)
    assert "trained with fuse_steps" in ours.stderr
    assert "batch hook" not in ours.stderr


def test_the_collector_passes_over_the_imports_but_never_over_a_model():
    code = """
        import gc, weakref, keras_perfkit as kp
        from keras_perfkit.acceleration import every_model

        kp.accelerate()
        import keras, keras_tuner
        assert len(gc.get_objects()) < gc.get_freeze_count() / 10

        model = weakref.ref(kept := keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
        every_model._spare_imports_the_collector()
        del kept
        keras.backend.clear_session()
        assert model() is None
    """
    run_python(code)


def test_a_file_that_an_earlier_module_leaves_open_is_written(tmp_path, monkeypatch):
    (tmp_path / "notes.py").write_text("class Notes: log = open('log', 'w')")
    lines = ["from notes import Notes", "import keras_tuner", "Notes.log.write('kept')"]
    (tmp_path / "search.py").write_text("\n".join(lines))
    monkeypatch.delenv("PYTHONPATH", raising=False)  # With it, no process finalizes its cycles.
    command = [sys.executable, "-m", "keras_perfkit", "run", "search.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert (tmp_path / "log").read_text() == "kept"
