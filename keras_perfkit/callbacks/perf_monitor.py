import math
import os
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from keras_perfkit import profiling
from keras_perfkit.auditing.audit import check_rule_ids
from keras_perfkit.callbacks._base import LoggingCallback, audit_run
from keras_perfkit.engine.run import Run
from keras_perfkit.internals.keras_loops import fits_in_this_thread
from keras_perfkit.measure.call_watch import called_at, watch_fit
from keras_perfkit.messages.checks import check_choice, check_integer, runs_on_tensorflow
from keras_perfkit.messages.notices import describe, warn
from keras_perfkit.monitoring.loops import CallSite, has_a_loop_of_fits
from keras_perfkit.monitoring.prediction_loops import PredictionLoop
from keras_perfkit.monitoring.reporter import Reporter
from keras_perfkit.monitoring.watch import Watch
from keras_perfkit.profiling.taking.schedule import Schedule, check_num_steps
from keras_perfkit.report.record import Report

# Of the traced window. One slow step shows as much as five, at a fifth of the cost.
_MOST_STEPS, _ENOUGH_SECONDS = 5, 0.1


class PerfMonitor(LoggingCallback):
    """Names what limits a `fit`, how much faster it could be, and what to change.

    It does the work of `Throughput`, `MemoryLogger`, `WindowedProfiler` and `PracticeCheck`
    together, prints a summary, and writes `report.json` and `report.html`. A `fit` that crashes or
    is interrupted still leaves a report, and a long one prints its verdict early.

    Args:
        log_dir: Each `fit` writes into a new folder under this one. A loop of them shares one.
        start_step: The earliest step to trace. The window moves later to avoid warm-up.
        num_steps: How many steps to trace. None is 5, or fewer if they are slow.
        ignore: Ids of audit rules to leave out.
        try_fusing: After a `fit` that is long enough to afford it, time some steps and undo
            them, so that the headroom is measured. False always leaves it an estimate.
        verbose: False leaves the summary unprinted. Of several workers, only the chief prints it.
        server_port: Call `kp.profiling.start_server` with this, for traces on demand. The server
            outlives the `fit`, until `kp.profiling.stop_server`.
        server_host: Its `host`. Any address wider than loopback needs a secret.
        server_secret: Its `secret`. The callback does not keep it.

    Attributes:
        report: The `Report` of the latest `fit`, or of its loop so far, once it has ended.
            Without a `fit`, that of a loop of `predict`.
        run_dir: The folder of the latest `fit`.

    Example:

    ```python
    monitor = kp.callbacks.PerfMonitor("logs")
    model.fit(x, y, epochs=3, callbacks=[monitor])
    print(monitor.report.verdict, monitor.report.headroom)
    ```
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        *,
        start_step: int = 10,
        num_steps: int | None = None,
        ignore: Iterable[str] = (),
        try_fusing: bool = True,
        verbose: bool = True,
        server_port: int | None = None,
        server_host: str = "127.0.0.1",
        server_secret: str | None = None,
    ) -> None:
        super().__init__(log_dir)
        self._schedule = Schedule(
            start_step=check_integer("start_step", start_step, 0),
            num_steps=_MOST_STEPS if num_steps is None else check_num_steps(num_steps),
            enough_seconds=_ENOUGH_SECONDS if num_steps is None else math.inf,
            warm_up_retries=3,
            warns_of_bad_windows=False,
        )
        self.ignore = check_rule_ids(ignore)
        self.try_fusing = check_choice("try_fusing", try_fusing, (True, False))
        self.verbose = verbose
        self._reporter: Reporter | None = None
        self._predictions: PredictionLoop | None = None
        self._copied_report: Report | None = None
        self._call_watch = watch_fit()
        if server_port is not None:
            profiling.start_server(server_port, host=server_host, secret=server_secret)
        elif server_host != "127.0.0.1" or server_secret is not None:
            raise ValueError("`server_host` and `server_secret` need a `server_port`.")

    @property
    def report(self) -> Report | None:
        if self._reporter:
            return self._reporter.report
        return self._predictions.report() if self._predictions else self._copied_report

    def on_predict_end(self, logs: dict[str, Any] | None = None) -> None:
        if any(fits_in_this_thread()) or has_a_loop_of_fits(self.log_dir):
            return
        try:
            self._predictions = PredictionLoop.after_a_call(self.model, self.log_dir, self.verbose)
        except Exception as error:
            warn(f"Judging the calls of `predict` failed ({describe(error)}).")
        if self._predictions and self._predictions.folder and not self._reporter:
            self.run_dir = str(self._predictions.folder.path)

    def _join(self, run: Run) -> None:
        self._call_watch = watch_fit()  # A copy of this callback has none yet.
        began, started_at = called_at(run.model), perf_counter()
        site = CallSite(run, self.log_dir)
        self._reporter = site.reporter_to_join() or self._new_reporter(run)
        self.run_dir = str(self._reporter.folder.path)
        site.remember(self._reporter)
        self._reporter.join(run, began, started_at)

    def _new_reporter(self, run: Run) -> Reporter:
        folder = self._new_run_folder(run)
        # On other backends, that finding's fix is this callback.
        ignore = self.ignore if runs_on_tensorflow() else (*self.ignore, "not-inspected")
        watch = Watch(run, folder, self._schedule, audit_run(run, ignore))
        return Reporter(watch, folder, self.try_fusing, self.verbose and run.is_chief)

    def __getstate__(self) -> dict[str, Any]:
        live = dict.fromkeys(("_reporter", "_predictions", "_call_watch"))
        return {**super().__getstate__(), **live, "_copied_report": self.report}
