"""Gathers the next steps that the evidence supports, and puts the safest good one first."""

from collections.abc import Callable, Iterable

from keras_perfkit.auditing.audit import CHANGES_LEARNING
from keras_perfkit.diagnosis import reasons, thresholds
from keras_perfkit.diagnosis.remedies import callbacks, data, speedups, steps, validation
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.records.diagnosis import Advice

_REMEDIES: dict[str, Callable[[Evidence], Iterable[Advice]]] = {
    "input-bound": data.for_waiting,
    "epoch-start-bound": data.for_epoch_starts,
    "copy-bound": data.for_copies,
    "callback-bound": callbacks.for_callbacks,
    "validation-bound": validation.for_validation,
    "overhead-bound": steps.for_overhead,
    "optimizer-bound": steps.for_the_optimizer,
    "metrics-bound": steps.for_the_metrics,
    "retracing": steps.for_retracing,
    "startup-bound": steps.for_the_start,
    "short-calls": steps.for_short_calls,
}


def next_steps(evidence: Evidence, verdict: str) -> tuple[Advice, ...]:
    """Advice with no predicted gain is given only for the verdict's own cause."""
    found = [*speedups.of_speedups(evidence, verdict)]
    for cause, remedies in _REMEDIES.items():
        # What takes an edit that we cannot print is worth the user's time only for the verdict.
        found += (each for each in remedies(evidence) if cause == verdict or _is_ready(each))
    found += _off_slow_paths(evidence, verdict)
    kept = [each for each in found if not each.gain or each.gain >= thresholds.GAIN_WORTH_A_LINE]
    best = max((_worth(each) for each in kept if not each.changes_learning), default=0)

    def rank(advice: Advice) -> tuple[object, ...]:
        is_good = bool(advice.gain) and _saved(advice) >= thresholds.NEARLY_AS_GOOD * best
        return advice.changes_learning, not is_good, is_good and _risk(advice), -_saved(advice)

    return tuple(sorted(kept, key=rank))


def _is_ready(advice: Advice) -> bool:
    return bool(advice.gain and advice.remedies)


def _saved(advice: Advice) -> float:
    """As a share of the run."""
    return 1 - 1 / advice.gain if advice.gain else 0.0


def _worth(advice: Advice) -> float:
    return _saved(advice) * (1 if advice.remedies else thresholds.WORTH_OF_AN_EDIT)


def _risk(advice: Advice) -> int:
    if speedups.ACCELERATE in advice.remedies:
        return 0
    return 3 if not advice.remedies else 2 if advice.side_effect else 1


def _off_slow_paths(evidence: Evidence, verdict: str) -> list[Advice]:
    """Each rule once, at its costliest place. `accelerate` has its own line."""
    found = (each for each in reasons.slow_paths(evidence, verdict) if "kp.accel" not in each.fix)
    by_rule = {each.rule: each for each in reversed(list(found))}
    return [
        Advice(
            f"Take {finding.where} off its slow path ({rule}).",
            finding.fix,
            changes_learning=rule in CHANGES_LEARNING,
        )
        for rule, finding in reversed(by_rule.items())
    ]
