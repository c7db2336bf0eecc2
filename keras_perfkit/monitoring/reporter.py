"""Decides when a run's report is written and printed: early, at its end, and after a loop."""

from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from keras_perfkit.diagnosis.thresholds import CALLS_OF_A_LOOP
from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.engine.run import Run
from keras_perfkit.measure.timekeeper import LAST_HOOKS_KEY
from keras_perfkit.messages.notices import describe
from keras_perfkit.monitoring.early_verdict import EarlyVerdict
from keras_perfkit.monitoring.watch import Watch
from keras_perfkit.report.record import FILE_NAME, PAGE_NAME, Report
from keras_perfkit.report.terminal import print_summary
from keras_perfkit.system.files import RunFolder

# A kill gives no notice, so a draft is written at growing intervals between these.
_DRAFT_SECONDS = (5.0, 30.0)
# The report is made again if the callbacks' `on_train_end` has taken this much of the run.
_NOTABLE_LAST_HOOKS = 0.01


class LastCall(NamedTuple):
    steps: int
    epochs: int
    seconds: float


class Reporter(Observer):
    """`last_call` is None while a call runs, and after one that has raised."""

    job = "Reporting"
    can_wait = True

    def __init__(self, watch: Watch, folder: RunFolder, tries_steps: bool, prints: bool) -> None:
        self.folder = folder
        self.last_call: LastCall | None = None
        self._watch, self._tries_steps, self._prints = watch, tries_steps, prints
        self._run: Run | None = None
        self._report: Report | None = None
        self._saved_in = "nowhere: the folder could not be written"
        self._early = EarlyVerdict()
        self._began, self._called_at, self._draft_due = perf_counter(), 0.0, 0.0
        self._drafted_trace: object = None
        self._calls = self._calls_printed = self._steps = self._epochs = 0
        self._is_training = self._has_judged_the_loop = self._can_report = False

    @property
    def report(self) -> Report | None:
        """None while a call trains. That of a loop is brought up to date when it is asked for."""
        if self._report is None and self._can_report and not self._is_training:
            self._publish(is_final=True)
        return None if self._is_training else self._report

    def join(self, run: Run, called_at: float, set_up_since: float) -> None:
        run.goes_on, self._called_at = self._calls > 0, called_at
        self._run, self._is_training, self.last_call = run, True, None
        self._calls, self._steps, self._epochs = self._calls + 1, 0, 0
        self._watch.observe(run, called_at)
        run.observe(self)
        self._watch.timekeeper.note_set_up(perf_counter() - set_up_since)

    def note_another_design(self) -> None:
        self._watch.has_one_design = False

    def epoch_begins(self, epoch: int) -> None:
        self._epochs += 1

    def execution_ended(self, execution: Execution) -> None:
        self._steps = execution.steps.stop
        if self._is_due() or self._watch.trace is not self._drafted_trace:
            self._draft()

    def validation_goes_on(self) -> None:
        if self._is_due():
            self._draft()

    def fit_ended(self, error: BaseException | None) -> None:
        assert self._run
        watch, self._is_training, self._report = self._watch, False, None
        watch.error = None if error is None else describe(error)
        # Writing after each call of a loop would take longer than the call.
        if error is not None or self._calls.bit_count() == 1 or self._is_due():
            self._look()
            if error is None and self._tries_steps and self._calls == 1:
                watch.timekeeper.charge("monitoring")
                watch.rehearse(self._run)
            watch.timekeeper.charge("monitoring")
            self._publish(is_final=True)
        watch.timekeeper.charge("monitoring")

    def fit_returns(self) -> None:
        self._run, report = None, self._report
        self._watch.end_call()
        seconds = self._watch.timekeeper.charge(LAST_HOOKS_KEY)
        if self._watch.error is None:
            self.last_call = LastCall(self._steps, self._epochs, perf_counter() - self._called_at)
        if report and seconds > _NOTABLE_LAST_HOOKS * report.run.total:
            report = self._publish(is_final=True)
        if report and self._is_worth_printing(report):
            self._print(report)
        self._watch.timekeeper.charge("monitoring")

    def conclude(self) -> None:
        """Once a loop is over. A folder that the program has removed by then stays so."""
        with suppress(OSError, ValueError):  # Standard output may be closed too.
            is_due = self._calls > max(self._calls_printed, 1)
            is_wanted = is_due and self.folder.path.is_dir()
            if is_wanted and (report := self.report):
                self._print(report)

    def _draft(self) -> None:
        assert self._run
        self._look()
        draft = self._publish(is_final=False)
        if self._prints and self._calls == 1 and not self._watch.is_in_doubt:
            self._early.consider(draft, self._run, self._saved_in)

    def _is_due(self) -> bool:
        return perf_counter() >= self._draft_due

    def _is_worth_printing(self, report: Report) -> bool:
        if self._calls == 1 or report.error:
            return True
        is_sure = self._calls >= CALLS_OF_A_LOOP and report.verdict != "inconclusive"
        is_news = is_sure and not self._has_judged_the_loop
        self._has_judged_the_loop |= is_sure
        return is_news

    def _look(self) -> None:
        assert self._run
        self._watch.look_at(self._run)
        self._can_report = True

    def _publish(self, is_final: bool) -> Report:
        now, (shortest, longest) = perf_counter(), _DRAFT_SECONDS
        self._draft_due = now + min(max(now - self._began, shortest), longest)
        self._drafted_trace = self._watch.trace
        report = self._watch.report(is_final)
        self._report = report if is_final else None
        with self.folder.writing():
            report.save(self.folder.path / FILE_NAME)
            self._saved_in = str(self.folder.path)
            report.save(self.folder.path / PAGE_NAME)
        return report

    def _print(self, report: Report) -> None:
        self._calls_printed = self._calls
        if self._prints:
            print_summary(report, self._saved_in)
