"""All that a report holds."""

from dataclasses import dataclass

from keras_perfkit.records.diagnosis import Advice, StepSplit
from keras_perfkit.records.environment import Environment
from keras_perfkit.records.findings import Findings
from keras_perfkit.records.memory import MemoryGrowth, MemoryRecord
from keras_perfkit.records.parts import Part
from keras_perfkit.records.timing import (
    CallbackCost,
    Retracing,
    RunSplit,
    ThroughputSummary,
    TimelinePoint,
)
from keras_perfkit.records.traces import LayerCost, TraceSummary
from keras_perfkit.records.workers import Worker


@dataclass(frozen=True, kw_only=True, repr=False)
class ReportContent:
    """What `PerfMonitor` measured in one `fit`, and concluded.

    Attributes:
        verdict: The largest part that can be removed, such as "input-bound", or "inconclusive".
        headroom: The speed-up of the whole `fit` that the first advice predicts, or 1 if it
            predicts none. None with "inconclusive".
        reason: The figures behind the verdict, as a sentence or two.
        advice: The next steps. Those that change what is learnt come last.
        model_name: The name of the model.
        started_at: When the `fit` began, in ISO 8601.
        error: What ended the `fit` early, or None.
        is_final: False in the draft that a running or killed `fit` leaves.
        steps_per_call: The most steps that one call of the train function ran.
        throughput: Speed over the whole `fit`; None if no step finished.
        step: Where the time of a steady step goes; None if that is not known.
        run: `parts`, in seven groups.
        callbacks: The cost of each callback's hooks, costliest first.
        retracing: The later steps that traced or compiled, and the shapes that changed.
        traces: The profiled window, if the `fit` reached it.
        memory: The last memory reading, which has the peaks.
        memory_growth: Steady growth, if there was any.
        findings: What the audit found when the `fit` began; None if it failed.
        environment: Versions and hardware.
        timeline: Step time and memory over the run, in up to 400 stretches.
        worker: Which of several workers this was; None for a single process.
        parts: Where the time went, from the call of `fit` to its return.
        calls: Those of `fit`, or else of `predict`, if the report is of a loop.
        seconds_left: In a draft, the time that the remaining epochs are expected to take.
        matrix_flops_per_second: This machine's rate on a large matrix product, if it was measured.
    """

    verdict: str
    headroom: float | None
    reason: str
    advice: tuple[Advice, ...]
    model_name: str
    started_at: str
    error: str | None
    is_final: bool
    steps_per_call: int
    throughput: ThroughputSummary | None
    step: StepSplit | None
    run: RunSplit
    callbacks: tuple[CallbackCost, ...]
    retracing: Retracing
    traces: tuple[TraceSummary, ...]
    memory: MemoryRecord | None
    memory_growth: MemoryGrowth | None
    findings: Findings | None
    environment: Environment
    timeline: tuple[TimelinePoint, ...]
    worker: Worker | None = None
    parts: tuple[Part, ...] = ()
    calls: int | None = None
    seconds_left: float | None = None
    matrix_flops_per_second: float | None = None

    @property
    def layers(self) -> tuple[LayerCost, ...]:
        """Those of the traced window, costliest first."""
        return self.traces[-1].layers if self.traces else ()
