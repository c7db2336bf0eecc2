"""Groups the parts of a run by the verdict that each would call for."""

from collections import defaultdict

from keras_perfkit.diagnosis import thresholds
from keras_perfkit.evidence import loaders
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.records.parts import AT_THE_START, CALL_BATCHES, PAUSE, WAITING, Part
from keras_perfkit.records.timing import is_a_step_hook

# These stand for time in the steps that cannot be judged, and give no verdict.
UNDIVIDED, COLLECTIVES = "steps", "collectives"
_CAUSE_OF_KIND = {
    **dict.fromkeys(AT_THE_START, "startup-bound"),
    **dict.fromkeys(("forward", "backward", "loss", "other ops"), "compute-bound"),
    **dict.fromkeys(("starting calls", "predicting"), "short-calls"),
    **{kind: f"{kind}-bound" for kind in ("input", "optimizer", "metrics", "callback")},
    "retracing": "retracing",
    "copies": "copy-bound",
    "dispatch": "overhead-bound",
    "validation": "validation-bound",
    "between epochs": "epoch-start-bound",
    UNDIVIDED: UNDIVIDED,
    COLLECTIVES: COLLECTIVES,
}
_OF_A_STEP = ("compute-bound", "optimizer-bound", "metrics-bound", "overhead-bound")


def causes_of(evidence: Evidence) -> dict[str, list[Part]]:
    """The one with the most removable seconds first, and likewise its largest part."""
    causes = defaultdict(list)
    for part in sorted(evidence.parts_by_the_end, key=lambda each: -each.seconds):
        if cause := _cause_of(part, evidence):
            causes[cause].append(part)

    def removable(cause: str) -> float:
        weights = ((each.seconds, _weight_of(each)) for each in causes[cause])
        return thresholds.REMOVABLE.get(cause, 1.0) * sum(s * weight for s, weight in weights)

    order = sorted(causes, key=removable, reverse=True)
    if order and order[0] in _OF_A_STEP and _waits_for_its_loader(evidence):
        order.sort(key=lambda cause: cause != "input-bound")
    return {cause: causes[cause] for cause in order}


def _waits_for_its_loader(evidence: Evidence) -> bool:
    """It works behind the steps and is the slower, so quicker steps would only wait longer."""
    split = evidence.split
    if not split or split.input_ms < thresholds.SHARE_OF_A_WAITING_STEP * split.training_ms:
        return False
    return loaders.background_ms(evidence) >= thresholds.SHARE_OF_A_BUSY_LOADER * split.training_ms


def _cause_of(part: Part, evidence: Evidence) -> str | None:
    cause = _CAUSE_OF_KIND.get(part.kind)
    if part.name == WAITING:
        return "input-bound"
    if part.name == CALL_BATCHES:
        return "validation-bound" if evidence.counts.calls else "compute-bound"
    if cause == COLLECTIVES and evidence.circumstances.is_mirrored:
        return "overhead-bound"  # There is no slower worker that they could be waiting for.
    if part.kind == "retracing" and not evidence.retracing.is_avoidable:
        cause = "startup-bound"
    if cause == "startup-bound" and evidence.counts.calls >= thresholds.CALLS_OF_A_LOOP:
        return None
    return cause


def _weight_of(part: Part) -> float:
    if part.name == PAUSE:
        return thresholds.WEIGHT_OF_A_PAUSE
    hook = part.name.rpartition(".")[2]
    is_batch_hook = part.kind == "callback" and is_a_step_hook(hook)
    return thresholds.WEIGHT_OF_A_BATCH_HOOK if is_batch_hook else 1.0
