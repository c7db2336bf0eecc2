"""Divides the time of validation, which is not traced, by what a training step shows."""

from keras_perfkit.evidence.evidence import USUAL_OVERHEAD_MS, Evidence
from keras_perfkit.records.parts import CALL_BATCHES, seconds_in

# A call in validation has fewer ops to start than one in training.
_CALL_OVER_TRAINING = 0.8
# A batch must take this many times what its call and its ops explain, for its loader to be blamed.
_UNEXPLAINED = 2.0
_MOST_STARTING = 0.9
_STARTS = ("between epochs", "starting calls")


def batch_ms(evidence: Evidence) -> float:
    seconds = seconds_in(evidence.parts, "validation")
    return 1000 * seconds / max(evidence.counts.validation_batches, 1)


def seconds_calling_between_fits(evidence: Evidence) -> float:
    """What the batches of `evaluate` and `predict` take whatever their size."""
    overhead_ms = evidence.split.overhead_ms if evidence.split else USUAL_OVERHEAD_MS
    batches = evidence.counts.inference_batches - evidence.counts.inferences
    seconds = sum(each.seconds for each in evidence.parts if each.name == CALL_BATCHES)
    return min(_CALL_OVER_TRAINING * overhead_ms * max(batches, 0) / 1000, seconds)


def validation_shares(evidence: Evidence) -> dict[str, float]:
    """Of "starts" and "calls", which cost the same whatever the data, of "ops" and of "input"."""
    total, setup, split = batch_ms(evidence), evidence.circumstances, evidence.split
    if not (total and setup.validation):
        return {"ops": 1.0}
    starts = _share_of_starts(evidence)
    total *= 1 - starts
    call = _CALL_OVER_TRAINING * (split.overhead_ms if split else USUAL_OVERHEAD_MS)
    ops, loader = _ops_ms(evidence), evidence.counts.validation_loader_ms
    if loader is None:
        may_wait = setup.validation.data_kind != "arrays" and total > _UNEXPLAINED * (call + ops)
    else:
        may_wait = loader > total / 2
    waiting = (1 - starts) * max(total - call - ops, 0) / total if may_wait else 0.0
    busy = 1 - starts - waiting
    # With no loader to blame, what a call cannot explain is the work of the ops.
    calls = min(busy * call / (call + ops or 1), _UNEXPLAINED * call / batch_ms(evidence))
    return {"starts": starts, "calls": calls, "ops": busy - calls, "input": waiting}


def _share_of_starts(evidence: Evidence) -> float:
    """On arrays, a validation takes as long to start as an epoch does."""
    setup, counts = evidence.circumstances, evidence.counts
    if not (setup.validation and setup.validation.data_kind == setup.data_kind == "arrays"):
        return 0.0
    gaps = (each for each in evidence.parts if each.kind in _STARTS and not each.name)
    starting = sum(each.seconds for each in gaps) * counts.validations / max(counts.epochs, 1)
    return min(starting / seconds_in(evidence.parts, "validation"), _MOST_STARTING)


def _ops_ms(evidence: Evidence) -> float:
    setup = evidence.circumstances
    if not (setup.validation and evidence.split):
        return 0.0
    trace, inference = evidence.steady_trace, ("forward", "loss", "metrics", "unattributed")
    share = sum(p.share for p in trace.phases if p.name in inference) if trace else 1 / 3
    size = setup.validation.batch_size or setup.batch_size or 1
    return share * evidence.split.compute_ms * size / (setup.batch_size or size)
