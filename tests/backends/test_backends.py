import importlib.util
from pathlib import Path

import pytest
from support import run_cases_on, run_python


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_without_tensorflow(backend):
    assert " passed" in run_cases_on(backend, Path(__file__).with_name("cases.py"))


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_installed_tensorflow_is_not_imported(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    code = """
        import sys, keras, numpy as np, keras_perfkit as kp

        model, x = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), np.ones((99, 3))
        model.compile("sgd", "mse")
        for _ in range(2):
            monitor = kp.callbacks.PerfMonitor(sys.argv[1], verbose=False)
            model.fit(x, x[:, 0], 4, verbose=0, callbacks=[monitor])
            kp.accelerate(model, verbose=False)
        print("tensorflow" in sys.modules)
    """
    printed = run_python(code, tmp_path, KERAS_BACKEND=backend, NEEDED_LIBRARIES=f"{backend} scipy")
    assert printed.splitlines()[-1] == "False"
