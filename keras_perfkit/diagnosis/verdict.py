"""Names the largest part of a run that can be removed, and how to remove it."""

from dataclasses import replace
from typing import NamedTuple

from keras_perfkit.diagnosis import reasons, thresholds
from keras_perfkit.diagnosis.advice import next_steps
from keras_perfkit.diagnosis.causes import COLLECTIVES, UNDIVIDED, causes_of
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.records.diagnosis import Advice
from keras_perfkit.records.parts import IN_A_STEP, Part, seconds_in
from keras_perfkit.records.timing import FEWEST_STEADY_STEPS


class Diagnosis(NamedTuple):
    verdict: str
    headroom: float | None
    reason: str
    advice: tuple[Advice, ...] = ()


def diagnose(evidence: Evidence) -> Diagnosis:
    evidence = _with_hidden_retracing(evidence)
    causes = causes_of(evidence)
    verdict = next(iter(causes), UNDIVIDED)
    if doubt := _why_no_verdict(evidence, verdict, causes.get(verdict, [])):
        return Diagnosis("inconclusive", None, reasons.of_no_verdict(evidence, doubt))
    steps = next_steps(evidence, verdict)
    headroom = steps[0].gain if steps and steps[0].gain else 1.0
    return Diagnosis(verdict, headroom, reasons.of_verdict(evidence, causes), steps)


def _why_no_verdict(evidence: Evidence, verdict: str, parts: list[Part]) -> str | None:
    steady_steps = evidence.times.steps if evidence.times else 0
    if steady_steps < FEWEST_STEADY_STEPS:
        total = sum(each.seconds for each in evidence.parts_by_the_end)
        outside_steps = sum(each.seconds for each in parts if each.kind not in IN_A_STEP)
        is_plain = outside_steps >= thresholds.SHARE_WITHOUT_STEADY_STEPS * total
        if verdict == "startup-bound":
            is_plain &= outside_steps >= thresholds.SECONDS_OF_A_LONG_START and _is_over(evidence)
        if not is_plain:
            return reasons.of_too_few_steps(evidence, steady_steps)
    if verdict == COLLECTIVES:
        return reasons.of_collectives(evidence)
    return reasons.of_undivided_steps(evidence) if verdict == UNDIVIDED else None


def _is_over(evidence: Evidence) -> bool:
    return evidence.counts.steps_left == 0 and not evidence.error


def _with_hidden_retracing(evidence: Evidence) -> Evidence:
    """With `steps_per_execution` the batches never reach Python, so only the trace shows it."""
    times, trace, setup = evidence.times, evidence.trace, evidence.circumstances
    if not (times and trace and trace.holds_warm_up and setup.uses_xla and setup.shapes_may_vary):
        return evidence
    is_typical = times.call_ms > trace.step_time_ms / 2
    if times.fetch_ms is not None or not is_typical or not 0 < trace.compute_share < 0.5:
        return evidence
    seconds, steps = seconds_in(evidence.clocked, "steps"), evidence.counts.steps
    return replace(
        evidence,
        clocked=(
            *(each for each in evidence.clocked if each.kind != "steps"),
            Part("retracing", seconds),
        ),
        retracing=replace(evidence.retracing, count=steps // evidence.steps_per_call, steps=steps),
    )
