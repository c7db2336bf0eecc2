"""Memory over several calls of `fit`, each of a few epochs."""

import mmap

import keras
import pytest
from support import dataset, fit, our_warnings, tiny_model

from keras_perfkit.callbacks import MemoryLogger, PerfMonitor
from keras_perfkit.monitoring import loops

MIB = 2**20


@pytest.fixture(params=["logger", "one report", "a report each"])
def callback(request, tmp_path, monkeypatch):
    if request.param == "logger":
        return MemoryLogger(tmp_path)
    if request.param == "a report each":
        monkeypatch.setattr(loops, "_SECONDS_OF_A_BRIEF_CALL", 0)
    return PerfMonitor(tmp_path, verbose=False, try_fusing=False)


def take(kept, mebibytes):
    # Mapped directly, or the allocator could reuse memory that earlier tests freed.
    kept.append(mmap.mmap(-1, mebibytes * MIB))
    kept[-1].write(b"x" * mebibytes * MIB)


def warnings_of(calls, epochs, callback, **hooks):
    model, data = tiny_model(), dataset(32)
    with our_warnings() as warned:
        for _ in range(calls):
            fit(model, data, keras.callbacks.LambdaCallback(**hooks), callback, epochs=epochs)
    return warned


@pytest.mark.parametrize(("calls", "epochs"), [(5, 6), (12, 2), (2, 14)])
def test_growth_by_epoch_is_named_once(calls, epochs, callback):
    kept = []
    (message,) = warnings_of(calls, epochs, callback, on_epoch_end=lambda *_: take(kept, 16))
    assert "in each epoch" in message and "runs out in about" in message
    if isinstance(callback, PerfMonitor):
        growth = callback.report.memory_growth
        assert growth.bytes_per_unit == pytest.approx(16 * MIB, rel=0.5)
        assert growth.seconds_until_limit > 0


def test_what_each_call_frees_is_no_growth(callback):
    kept = []
    hooks = {"on_epoch_end": lambda *_: take(kept, 16), "on_train_end": lambda _: kept.clear()}
    assert warnings_of(5, 6, callback, **hooks) == []


def test_what_a_call_takes_as_it_starts_is_no_growth_by_epoch(callback):
    kept = []
    assert warnings_of(7, 2, callback, on_train_begin=lambda _: take(kept, 48)) == []


def test_growth_that_has_ended_leaves_the_report(tmp_path):
    kept, monitor = [], PerfMonitor(tmp_path, verbose=False, try_fusing=False)
    assert len(warnings_of(3, 6, monitor, on_epoch_end=lambda *_: take(kept, 16))) == 1
    kept.clear()
    assert warnings_of(1, 6, monitor) == []
    assert monitor.report.memory_growth is None
