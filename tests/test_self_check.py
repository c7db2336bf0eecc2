"""`keras-perfkit self-check`, through its real processes."""

import json
import os
import textwrap
from dataclasses import asdict

import numpy as np
import pytest

import keras_perfkit as kp
from keras_perfkit.cli import main
from keras_perfkit.cli.doctor import Checkup
from keras_perfkit.fusion import routes
from keras_perfkit.kernels import optimizers
from keras_perfkit.records.findings import Finding, Findings
from keras_perfkit.self_check import comparing, programs, running
from keras_perfkit.self_check.results import SelfCheck

ACCELERATE = comparing.Addition("accelerate", accelerates=True)


def check(tmp_path, *options):
    status = main(["self-check", "--output", str(tmp_path / "found.json"), *options])
    return status, json.loads((tmp_path / "found.json").read_text())


def with_a_fault_in_its_processes(code, folder, monkeypatch):
    """`code` runs as each starts, with `command` set."""
    start = "import os, sys\ncommand = ' '.join(sys.orig_argv)\n"
    (folder / "sitecustomize.py").write_text(start + textwrap.dedent(code))
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_it_compares_and_times_a_program(tmp_path, monkeypatch, capsys, cache_folder):
    monkeypatch.chdir(tmp_path)
    assert main(["self-check", "--only", "dense", "--seconds", "1"]) == 0
    (file,) = tmp_path.iterdir()
    found, printed = json.loads(file.read_text()), capsys.readouterr()
    assert found["is_complete"]
    assert found["doctor"]["environment"]["keras_perfkit"] == kp.__version__
    (program,) = found["programs"]
    assert [(each["addition"], each["passed"]) for each in program["comparisons"]] == [
        ("accelerate", True),
        ("PerfMonitor", True),
        ("all speed-ups", True),
    ]
    assert "fuse_steps" in program["comparisons"][0]["used"]
    plain, ours = program["plain"], program["ours"]
    assert (ours["epochs"], ours["loss"]) == (plain["epochs"], pytest.approx(plain["loss"], 0.01))
    assert ("fuse_steps" in ours["summary"], plain["summary"]) == (True, "")
    assert "1 program on the CPU: passed" in printed.out
    assert file.name in printed.err
    assert not list(cache_folder.iterdir())


@pytest.mark.parametrize("program", sorted(set(programs.NAMES) - {"dense"}))
def test_each_program_trains_as_in_plain_keras(program):
    plain, _ = comparing._outcome(program, comparing.Addition("nothing"))
    assert ("error" in plain) == (program == programs.FAULTY)
    allowed = 0.05 if program == programs.IN_16_BITS else 1e-3
    found = comparing._compare(program, plain, allowed, ACCELERATE)
    assert found.passed, found
    assert found.used


def test_it_names_a_speed_up_that_learns_something_else(monkeypatch):
    scalars = optimizers._scalars_of
    monkeypatch.setattr(
        optimizers, "_scalars_of", lambda adam: {k: 0.99 * v for k, v in scalars(adam).items()}
    )
    some = [kp.speedups.catalog()[name] for name in ("optimizer_kernel", "single_trace")]
    monkeypatch.setattr(comparing, "exact_speedups", lambda: some)
    found = {each.addition: each.passed for each in comparing.comparisons("dense")}
    assert found.items() >= {
        ("all speed-ups", False),
        ("optimizer_kernel", False),
        ("single_trace", True),
        ("PerfMonitor", True),
    }


@pytest.mark.parametrize(
    ("broken", "addition"),
    [
        ((optimizers, "_scalars_of"), comparing.Addition("kernel", ["optimizer_kernel"])),
        ((routes.LoopMaker, "xla_loop"), ACCELERATE),
    ],
)
def test_a_speed_up_that_falls_back_does_not_pass(broken, addition, monkeypatch):
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    found = comparing._compare("dense", {}, 1e-3, addition)
    assert (found.passed, "ZeroDivisionError" in found.fault) == (False, True)


def test_a_gpu_that_is_not_used_is_a_problem():
    finding = Finding("gpu-unused", "warning", "process", "", "")
    doctor = Checkup({"gpus": []}, {}, {}, Findings([finding]))
    (problem,) = SelfCheck(doctor=json.loads(json.dumps(asdict(doctor)))).problems
    assert "GPU is not used" in problem


@pytest.mark.parametrize(
    ("ours", "difference"),
    [
        ({"w": [2, np.nan], "steps": "3"}, 0),
        ({"w": [3, np.nan], "steps": "3"}, 0.5),
        ({"w": [np.nan, np.nan], "steps": "3"}, None),
        ({"w": [2, 1], "steps": "3"}, None),
        ({"w": [2, np.nan], "steps": "4"}, None),
        ({"w": [2, np.nan], "steps": "3", "error": "ValueError"}, None),
    ],
)
def test_differences(ours, difference):
    assert comparing._largest_difference(ours, {"w": [2, np.nan], "steps": "3"})[1] == difference


def test_a_crash_and_a_hang_are_recorded_and_it_goes_on(tmp_path, monkeypatch, capsys):
    code = """
        if "doctor" in command:
            print('{"environment": {"backend": "JAX", "gpus": ["Some GPU"]}}', flush=True)
            os._exit(0)
        if "convnet" in command:
            print("at", os.path.expanduser("~/model.py"), file=sys.stderr, flush=True)
            os.abort()
        if "lstm" in command:
            __import__("time").sleep(600)
    """
    with_a_fault_in_its_processes(code, tmp_path, monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path / "sömeone"))
    monkeypatch.setattr(running, "_PATIENCE_SECONDS", 4)
    status, found = check(tmp_path, "--only", "convnet", "jpeg_pipeline", "lstm")
    crashed, hung = (each["crash"] for each in found["programs"])
    assert ("at ~/model.py" in crashed, hung[:14]) == (True, "It did not end")
    assert status == 1
    assert "on Some GPU: FAILED (convnet, lstm, check-gpu)" in capsys.readouterr().out


def test_a_broken_install_is_the_finding(tmp_path, monkeypatch, capsys):
    with_a_fault_in_its_processes("sys.modules['keras'] = None", tmp_path, monkeypatch)
    status, found = check(tmp_path, "--json")
    assert (status, found["programs"]) == (1, [])
    assert "broken-install" in json.dumps(found["doctor"])
    assert json.loads(capsys.readouterr().out) == found


def test_ctrl_c_leaves_the_file(tmp_path, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "_run", interrupted)
    status, found = check(tmp_path)
    assert (status, found["is_complete"]) == (130, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", __file__], "exists already"),
        (["--output", os.path.join(__file__, "a.json")], "there is no folder"),
        (["--seconds", "-1"], "must be a number from 0"),
        (["--only", "gan"], "invalid choice"),
    ],
)
def test_bad_arguments(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["self-check", *options])
    assert message in capsys.readouterr().err
