"""All the observers of a monitored run, and the evidence and the report that they give."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from keras_perfkit.backends.environment import read_environment
from keras_perfkit.diagnosis.rehearsal_plan import plan_rehearsal
from keras_perfkit.diagnosis.verdict import diagnose
from keras_perfkit.engine.run import Run
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.measure.batch_watch import BatchWatch
from keras_perfkit.measure.matrix_rate import matrix_flops_per_second
from keras_perfkit.measure.step_clock import StepClock
from keras_perfkit.measure.timekeeper import Timekeeper
from keras_perfkit.measure.timeline import Timeline
from keras_perfkit.memory.watcher import MemoryWatcher
from keras_perfkit.messages.notices import describe, warn
from keras_perfkit.monitoring.circumstances import circumstances_of
from keras_perfkit.monitoring.validation_data import validation_of
from keras_perfkit.profiling.taking.profiler import SharedTrace
from keras_perfkit.profiling.taking.schedule import Schedule
from keras_perfkit.profiling.taking.windows import WindowTracer
from keras_perfkit.records.findings import Findings
from keras_perfkit.records.parts import in_groups
from keras_perfkit.records.traces import TraceSummary
from keras_perfkit.report.record import Report
from keras_perfkit.system.files import RunFolder


class Watch:
    """It outlasts a call of `fit`, and then holds neither the model nor the data."""

    def __init__(
        self, run: Run, folder: RunFolder, schedule: Schedule, findings: Findings | None
    ) -> None:
        self.timekeeper = Timekeeper(SharedTrace.is_running)
        self.error: str | None = None
        self.has_one_design = True
        self._folder, self._schedule, self._findings = folder, schedule, findings
        self._model_name, self._worker = run.model.name, run.worker
        self._started_at = datetime.now().astimezone().isoformat(timespec="seconds")
        self._validation = None
        with suppress(Exception):  # It runs before any guard, and only advice depends on it.
            self._validation = validation_of(run.model)
        self._clock = StepClock(SharedTrace.is_running)
        self._memory = MemoryWatcher(folder, every_n_steps=50, time_budget=0.002)
        self._timeline = Timeline(self._latest_memory)
        self._batches = BatchWatch(run.batch_spec)
        self._traces: list[TraceSummary] = []
        self._has_traced_the_loop = False
        self._measured: dict[str, float | None] = {}

    @property
    def trace(self) -> TraceSummary | None:
        return next(reversed(self._traces), None)

    @property
    def is_in_doubt(self) -> bool:
        """Only the second epoch tells whether the wait is for stages before a cache or after."""
        return self._circumstances.maps_after_a_cache and self.evidence().fills_a_cache

    def observe(self, run: Run, called_at: float) -> None:
        self.timekeeper.begin_call(run, called_at)
        # The clocks come before the tracer, to see the profiler still running on its last step.
        for each in (self.timekeeper, self._clock, self._memory, self._timeline, self._batches):
            run.observe(each)
        if schedule := self._schedule_for(run):
            tracer = WindowTracer(schedule, self._folder, run, run.model)
            self._traces = tracer.summaries
            run.observe(tracer)

    def look_at(self, run: Run) -> None:
        """Reads what takes the model. It must come before the first `evidence`."""
        setup = circumstances_of(run, self._findings)
        self._circumstances = replace(
            setup, validation=self._validation, has_one_design=self.has_one_design
        )
        self._environment = read_environment()
        has_products = self.trace and self.trace.flops
        if has_products and diagnose(self.evidence()).verdict == "compute-bound":
            try:
                rate = matrix_flops_per_second(run.model.compute_dtype, setup.has_gpu)
            except Exception:  # As when the GPU has no room for it.
                rate = None
            self._measured["matrix_flops_per_second"] = rate

    def rehearse(self, run: Run) -> None:
        evidence = self.evidence()
        if not (plan := plan_rehearsal(evidence, diagnose(evidence))):
            return
        from keras_perfkit.monitoring.rehearsing import rehearse

        name = "fused_step_ms" if plan.kind == "fused" else "plain_step_ms"
        try:
            self._measured[name] = rehearse(plan, run, self._batches)
        except Exception as error:
            what = "`fuse_steps`" if plan.kind == "fused" else "steps on a ready batch"
            warn(f"Trying {what} failed ({describe(error)}), so its gain is an estimate.")

    def end_call(self) -> None:
        self._batches.drop_batches()

    def evidence(self) -> Evidence:
        ledger = self.timekeeper.ledger()
        return Evidence(
            circumstances=self._circumstances,
            times=ledger.steady_times,
            clocked=ledger.parts(),
            counts=ledger.counts(self.timekeeper.steps_left(), self.timekeeper.validations_left()),
            retracing=self._batches.retracing(),
            trace=self.trace,
            error=self.error,
            steps_per_call=max(self._clock.most_steps_per_execution, 1),
            **self._measured,
        )

    def report(self, is_final: bool) -> Report:
        evidence = self.evidence()
        return Report(
            **diagnose(evidence)._asdict(),
            model_name=self._model_name,
            started_at=self._started_at,
            error=self.error,
            is_final=is_final,
            steps_per_call=self._clock.most_steps_per_execution,
            throughput=self._clock.summary(),
            step=evidence.split,
            run=in_groups(evidence.parts),
            callbacks=evidence.times.callbacks if evidence.times else (),
            retracing=evidence.retracing,
            traces=tuple(self._traces[-1:]),
            memory=self._memory.final_record or next(reversed(self._memory.records), None),
            memory_growth=self._memory.growth,
            findings=self._findings,
            environment=self._environment,
            timeline=self._timeline.points(),
            worker=self._worker,
            parts=evidence.parts,
            calls=evidence.counts.calls if evidence.counts.calls > 1 else None,
            seconds_left=evidence.seconds_left,
            matrix_flops_per_second=evidence.matrix_flops_per_second,
        )

    def _schedule_for(self, run: Run) -> Schedule | None:
        """A loop whose calls end before the window gets one more try, from a call's first step."""
        if not run.goes_on:
            return self._schedule
        steps = min(run.epoch_iterator.num_batches or 0, self._schedule.num_steps)
        if self.trace or self._has_traced_the_loop or not steps:
            return None
        self._has_traced_the_loop = True
        return replace(self._schedule, start_step=0, num_steps=steps, warm_up_retries=0)

    def _latest_memory(self) -> int | None:
        return self._memory.records[-1].process_bytes if self._memory.records else None
