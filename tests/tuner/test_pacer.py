"""Trials on a machine whose speed is scripted, which a real one's cannot be."""

import types

import pytest

from keras_perfkit.tuner import pacer as pacing
from keras_perfkit.tuner.process import TrialError
from keras_perfkit.tuner.timing import Turn, measure


class Process:
    def __init__(self, machine, speed):
        self.machine, self.speed, self.is_closed = machine, speed, False

    def ask(self, command):
        if self.speed is None:
            raise TrialError("the data ran out")
        speed = self.speed * self.machine.speed
        return Turn(speed, 1000 / speed, 0.0, peak_mib=1.0)

    def close(self):
        self.is_closed = True


@pytest.fixture
def machine():
    return types.SimpleNamespace(speed=1.0)


def run(pacer, process):
    measured = measure(process, 3, pacer.slowdown)
    return measured.samples_per_second, measured.step_time_ms, pacer.adopts(process, measured)


def test_drift_does_not_change_the_ranking(machine):
    pacer = pacing.Pacer()
    first, slower, faster = (Process(machine, speed) for speed in (100, 50, 125))
    assert run(pacer, first) == (100, 10, True)
    machine.speed = 4.0
    assert run(pacer, slower) == (50, 20, False)
    machine.speed = 0.5
    assert run(pacer, faster) == (125, 8, True)
    assert (first.is_closed, faster.is_closed) == (True, False)
    pacer.close()
    assert faster.is_closed


def test_failing_pacer_does_not_fail_the_trial(machine):
    pacer, first = pacing.Pacer(), Process(machine, 100)
    run(pacer, first)
    first.speed = None
    assert run(pacer, Process(machine, 50)) == (50, 20, True)
    assert first.is_closed


@pytest.mark.parametrize(("name", "value"), [("available_bytes", 2**21), ("visible_gpus", ["GPU"])])
def test_no_trial_stays_where_memory_is_scarce(name, value, machine, monkeypatch):
    monkeypatch.setattr(pacing, name, lambda: value)
    assert run(pacing.Pacer(), Process(machine, 100)) == (100, 10, False)
