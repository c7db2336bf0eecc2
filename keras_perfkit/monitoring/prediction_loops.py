"""Judges a loop of `predict` calls that were given the monitor, and that no `fit` is a part of."""

import atexit
from contextlib import suppress
from datetime import datetime
from time import perf_counter

import keras

from keras_perfkit import backends
from keras_perfkit.backends.environment import read_environment
from keras_perfkit.diagnosis.thresholds import CALLS_OF_A_LOOP
from keras_perfkit.diagnosis.verdict import diagnose
from keras_perfkit.engine.session import sessions_of
from keras_perfkit.evidence.circumstances import Circumstances
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.internals.lookup import locals_on_stack
from keras_perfkit.measure.call_watch import inferences_so_far, watch_inference
from keras_perfkit.measure.ledger import parts_between_calls
from keras_perfkit.monitoring.pipelines import kind_of
from keras_perfkit.records.parts import Part, in_groups
from keras_perfkit.records.timing import Counts, Retracing
from keras_perfkit.report.record import FILE_NAME, PAGE_NAME, Report
from keras_perfkit.report.terminal import print_summary
from keras_perfkit.speedups import ACCELERATE
from keras_perfkit.system.files import RunFolder


class PredictionLoop:
    """A call is timed only once it has returned, so the first and the latest are left out."""

    def __init__(self, model: keras.Model, log_dir: str, prints: bool) -> None:
        self.folder: RunFolder | None = None
        self._log_dir, self._prints, self._model_name = log_dir, prints, model.name
        self._started_at = datetime.now().astimezone().isoformat(timespec="seconds")
        self._watch = watch_inference()
        self._first = self._latest = inferences_so_far()
        self._began = self._ended = self._last_hook = perf_counter()
        self._hooks = self._calls_printed = 0
        kind = kind_of(next(locals_on_stack("predict"), {}).get("x"))
        self._circumstances = Circumstances(
            backend=backends.current().title,
            data_kind=kind,
            is_accelerated=ACCELERATE in sessions_of(model),
            on_offer=frozenset({"short_calls"} if kind == "arrays" else ()),
        )

    @classmethod
    def after_a_call(cls, model: keras.Model, log_dir: str, prints: bool) -> "PredictionLoop":
        if log_dir not in _loops:
            _loops[log_dir] = cls(model, log_dir, prints)
        loop = _loops[log_dir]
        loop._latest, loop._hooks = inferences_so_far(), loop._hooks + 1
        if loop._hooks <= 2:
            loop._first = loop._latest
        loop._ended, loop._last_hook = loop._last_hook, perf_counter()
        if not loop._calls_printed:
            loop.print_news()
        return loop

    @property
    def _calls(self) -> int:
        return int(self._latest.calls - self._first.calls)

    def report(self) -> Report | None:
        """Also writes its files. None until there are enough calls."""
        if self._calls < CALLS_OF_A_LOOP:
            return None
        done = self._latest.since(self._first)
        totals = done.within(self._ended - self._began)
        tracing = [Part("retracing", totals["tracing again"])] * bool(done.tracing)
        evidence = Evidence(
            circumstances=self._circumstances,
            times=None,
            clocked=(*tracing, *parts_between_calls(totals)),
            counts=Counts(0, 0, 0, inferences=self._calls, inference_batches=int(done.batches)),
            retracing=Retracing(0, 0, ()),
            trace=None,
        )
        report = Report(
            **diagnose(evidence)._asdict(),
            error=None,
            throughput=None,
            step=None,
            callbacks=(),
            traces=(),
            memory=None,
            memory_growth=None,
            findings=None,
            timeline=(),
            model_name=self._model_name,
            started_at=self._started_at,
            is_final=True,
            steps_per_call=1,
            run=in_groups(evidence.parts),
            retracing=evidence.retracing,
            environment=read_environment(),
            parts=evidence.parts,
            calls=self._calls,
        )
        self.folder = folder = self.folder or RunFolder(self._log_dir, "")
        with folder.writing():
            for name in (FILE_NAME, PAGE_NAME):
                report.save(folder.path / name)
        return report

    def print_news(self) -> None:
        if self._calls > self._calls_printed and (report := self.report()):
            self._calls_printed = self._calls
            if self._prints and self.folder:
                print_summary(report, str(self.folder.path))


_loops: dict[str, PredictionLoop] = {}


@atexit.register
def _conclude_loops() -> None:
    """A folder that the program has removed by then stays so."""
    for loop in _loops.values():
        with suppress(OSError, ValueError):  # Standard output may be closed too.
            if loop.folder and loop.folder.path.is_dir():
                loop.print_news()
