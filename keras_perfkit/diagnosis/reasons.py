"""The sentences that give the figures behind a verdict."""

from collections.abc import Iterator

from keras_perfkit.auditing.audit import SLOW_PATHS
from keras_perfkit.diagnosis import thresholds
from keras_perfkit.evidence import validation
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.messages.tables import count_of, format_ms, format_seconds
from keras_perfkit.records.findings import Finding
from keras_perfkit.records.parts import (
    CALL_BATCHES,
    CALL_STARTS,
    FIRST_BATCH,
    LAST_HOOKS,
    PAUSE,
    UNFINISHED,
    WAITING,
    Part,
    seconds_in,
)
from keras_perfkit.records.timing import FEWEST_STEADY_STEPS
from keras_perfkit.records.traces import COLLECTIVES, LayerCost

_SUBJECTS = {
    "input-bound": "Waiting for the training data takes",
    "overhead-bound": "Python and the dispatch of each step take",
    "compute-bound": "The layers and the loss take",
    "optimizer-bound": "The optimizer's update takes",
    "metrics-bound": "The metrics take",
    "copy-bound": "Copies between the host and the GPU take",
    "callback-bound": "Callbacks take",
    "validation-bound": "Validation takes",
    "retracing": "Tracing or compiling the step again takes",
    "startup-bound": "Starting takes",
    "epoch-start-bound": "The gaps between epochs take",
    "short-calls": "Starting the calls takes",
}
_PLACES_IN_THE_AUDIT = {
    "compute-bound": ("loss", "step"),
    "overhead-bound": ("step",),
    "optimizer-bound": ("optimizer",),
    "metrics-bound": ("metrics",),
}
_LAYERS_NAMED = 3
_TOO_FEW_TO_TELL = "It had too few steps to tell what would limit a longer run."
_NO_GPU_EVENTS = (
    "The trace holds no GPU events, so only the clocks were used. Either the model is not on the "
    "GPU, `device_tracer_level` is 0, or CUPTI is missing or not permitted: run "
    "`keras-perfkit doctor`, and see NVIDIA's note on ERR_NVGPUCTRPERM."
)


def of_verdict(evidence: Evidence, causes: dict[str, list[Part]]) -> str:
    (verdict, parts), *others = causes.items()
    sentences = [
        f"{_subject(verdict, parts)} {_amount(evidence, parts, in_full=True)}.",
        *_details(evidence, verdict, parts),
        *(each.message for each in slow_paths(evidence, verdict)[:1]),
        *_asides(evidence, verdict, dict(others)),
    ]
    return _joined(evidence, sentences)


def of_no_verdict(evidence: Evidence, doubt: str) -> str:
    largest = sorted(evidence.parts_by_the_end, key=lambda each: -each.seconds)[:3]
    amounts = ", ".join(f"{each.label} {_amount(evidence, [each])}" for each in largest)
    return _joined(evidence, [doubt, f"The largest parts are {amounts}."])


def of_too_few_steps(evidence: Evidence, steady_steps: int) -> str:
    if not evidence.counts.calls:
        return "Neither the start nor the batches of `predict` take half of this loop."
    text = (
        f"It was too short to judge: {steady_steps} of its steps ran outside warm-up and the "
        f"trace, and a verdict needs {FEWEST_STEADY_STEPS}."
    )
    if evidence.error or evidence.counts.steps_left:
        return text
    return f"{text} If this `fit` is in a loop, the next calls join this report."


def of_collectives(evidence: Evidence) -> str:
    ms = evidence.trace.collective_ms if evidence.trace else 0
    return (
        f"Collectives take {format_ms(ms)} of a traced step. Either a slower worker is being "
        "waited for, which `keras-perfkit report LOG_DIR` names, or each replica's batch is too "
        "small to pay for the exchange."
    )


def of_undivided_steps(evidence: Evidence) -> str:
    if evidence.misses_the_gpu:
        return "The steps take most of the time, and their compute cannot be told from dispatch."
    if evidence.circumstances.is_untraced_worker:
        return (
            "No callback holds this worker back. Telling more takes a trace, which is safe on a "
            "worker other than the chief from TensorFlow 2.22 on."
        )
    if evidence.steady_trace:
        return (
            "The traced steps were over twice as fast as the others, so they do not show where "
            "the time goes. Trace more of them (`num_steps`), or others (`start_step`)."
        )
    return (
        "No steady steps were traced, so compute cannot be told from dispatch. Train for longer, "
        "lower `start_step`, and stop any other profiler."
    )


def slow_paths(evidence: Evidence, verdict: str) -> list[Finding]:
    """The audit's findings on what this verdict is about."""
    layers = [each.name for each in _costly_layers(evidence)] if verdict == "compute-bound" else []
    places = [*layers, *_PLACES_IN_THE_AUDIT.get(verdict, ())]
    return [
        finding
        for place in places
        for finding in evidence.circumstances.findings
        if finding.rule in SLOW_PATHS and _overlap(place, finding.where)
    ]


def _subject(cause: str, parts: list[Part]) -> str:
    if seconds_in(parts, COLLECTIVES):
        return "Dispatching each step and the exchange between its replicas take"
    names = [each.name for each in parts]
    if CALL_STARTS in names:
        of_fit = "`fit`, " if names[1:] else ""
        return f"Starting the calls of {of_fit}`predict` and `evaluate` takes"
    if CALL_BATCHES in names:
        opening = "Validation and the" if names[1:] else "The"
        return f"{opening} batches of `evaluate` and `predict` take"
    return _SUBJECTS[cause]


def _overlap(*paths: str) -> bool:
    """Whether they name one layer, or one is inside the other."""
    outer, inner = sorted((f"{each}/" for each in paths), key=len)
    return inner.startswith(outer)


def _joined(evidence: Evidence, sentences: list[str]) -> str:
    if evidence.error:
        steps = count_of(evidence.counts.steps, "step")
        sentences.insert(0, f"`fit` raised {evidence.error.partition(':')[0]} after {steps}.")
    return " ".join([*sentences, *[_NO_GPU_EVENTS] * evidence.misses_the_gpu])


def _amount(evidence: Evidence, parts: list[Part], in_full: bool = False) -> str:
    seconds, total = (sum(p.seconds for p in each) for each in (parts, evidence.parts_by_the_end))
    whole = ""
    if in_full:
        kind = "expected" if evidence.counts.steps_left else "run's own"
        whole = f" of the {kind} {format_seconds(total)}"
    return f"{format_seconds(seconds)}{whole} ({seconds / total:.0%})"


def _costly_layers(evidence: Evidence) -> list[LayerCost]:
    layers = evidence.steady_trace.layers[:_LAYERS_NAMED] if evidence.steady_trace else ()
    return [each for each in layers if each.share >= thresholds.NOTABLE_LAYER_SHARE]


def _details(evidence: Evidence, verdict: str, parts: list[Part]) -> Iterator[str]:
    counts, split, largest = evidence.counts, evidence.split, parts[0]
    if verdict == "input-bound":
        yield from _of_input(evidence, largest)
    elif verdict == "overhead-bound" and split:
        exchange_ms = 1000 * seconds_in(evidence.parts, COLLECTIVES) / max(counts.steps, 1)
        ms = split.overhead_ms + exchange_ms * evidence.circumstances.is_mirrored
        yield f"That is {format_ms(ms)} of each {format_ms(split.training_ms)} step."
    elif verdict == "compute-bound":
        yield from _of_layers(evidence)
    elif verdict == "optimizer-bound":
        yield "It updates every weight in each step, however few of them the batch has used."
    elif verdict == "callback-bound":
        name = "their `on_train_end`" if largest.name == LAST_HOOKS else largest.name
        yield f"The costliest is {name}, with {_amount(evidence, [largest])}."
    elif largest.name == CALL_BATCHES:
        batches, calls = counts.inference_batches, count_of(counts.inferences, "call")
        yield f"They ran {batches:,} batches in {calls}."
    elif verdict == "validation-bound":
        yield from _of_validation(evidence)
    elif verdict == "retracing":
        shapes = "; ".join(evidence.retracing.changing_shapes)
        yield f"It happened {count_of(evidence.retracing.count, 'time')}."
        if counts.models > 1:
            yield f"A loop trained {counts.models:,} models, and each has traces of its own."
        elif shapes:
            yield f"The shape that changes is {shapes}."
        else:
            yield "No batch changed its shape."
    elif verdict == "startup-bound":
        yield f"Most of that is {largest.label}, with {format_seconds(largest.seconds)}."
    elif verdict == "epoch-start-bound":
        yield _of_epoch_starts(evidence, largest)
    elif verdict == "short-calls":
        made = f", and at least {counts.inferences:,} of the others" if counts.inferences else ""
        if counts.calls:
            yield f"A loop made {count_of(counts.calls, 'call')} of `fit`{made}."
        yield "Each call prepares its data anew."


def _of_input(evidence: Evidence, largest: Part) -> Iterator[str]:
    times, split = evidence.times, evidence.split
    if largest.name == UNFINISHED:
        yield "Most of that is the wait for a batch that never came."
    elif evidence.fills_a_cache:
        yield "A cache is filling, so that wait is expected in the first epoch alone."
    elif largest.name == WAITING:
        yield "Most of that is in the first epoch, as when a cache fills."
    elif evidence.loader_share:
        yield "That includes waiting for the cores that make the batches."
    elif times and split and times.loader_ms:
        yield f"The loader needs {format_ms(times.loader_ms)} for a batch."
        if split.input_ms > 2 * (times.fetch_ms or 0):
            yield "It holds the GIL meanwhile, so the step cannot overlap with it."


def _of_layers(evidence: Evidence) -> Iterator[str]:
    rate, described = evidence.matrix_flops_per_second, []
    for layer in _costly_layers(evidence):
        text = f"{layer.name} ({layer.share:.0%} of the compute"
        if rate and layer.flops_per_second:
            text += f", at {layer.flops_per_second / rate:.0%} of this machine's matrix rate"
        described.append(f"{text})")
    if described:
        subject = "layers are" if described[1:] else "layer is"
        yield f"The costliest {subject} {', '.join(described)}."
    elif evidence.steady_trace and evidence.steady_trace.layers:
        yield "No single layer stands out."


def _of_validation(evidence: Evidence) -> Iterator[str]:
    counts, setup = evidence.counts, evidence.circumstances.validation
    batches = round(counts.validation_batches / (counts.validations or 1))
    size = f" of {count_of(setup.batch_size, 'sample')}" if setup and setup.batch_size else ""
    ms = format_ms(validation.batch_ms(evidence))
    yield f"Each runs {batches:,} batch{'es' * (batches != 1)}{size}, at {ms} a batch."
    if validation.validation_shares(evidence).get("input", 0) > 0.5:
        yield "That is far more than the model needs, so its loader is the likely cause."


def _of_epoch_starts(evidence: Evidence, largest: Part) -> str:
    if largest.name == FIRST_BATCH:
        return (
            "Most of that is the wait for each epoch's first batch, as when a shuffle buffer fills."
        )
    if largest.name == PAUSE:
        return "Most of that is TensorFlow's pause to free the last epoch's iterator."
    if evidence.circumstances.data_kind == "PyDataset":
        return "That includes the loader's `on_epoch_begin` and `on_epoch_end`."
    return "Each epoch starts its input anew."


def _asides(evidence: Evidence, verdict: str, others: dict[str, list[Part]]) -> Iterator[str]:
    parts = evidence.parts_by_the_end
    notable = thresholds.NOTABLE_SHARE * sum(each.seconds for each in parts)
    for cause in [each for each in others if each in _SUBJECTS][:1]:
        if verdict == "startup-bound":
            is_known = evidence.times and evidence.times.steps >= FEWEST_STEADY_STEPS
            yield f"A longer run would be {cause}." if is_known else _TOO_FEW_TO_TELL
        elif sum(each.seconds for each in others[cause]) >= notable:
            yield f"{_subject(cause, others[cause])} {_amount(evidence, others[cause])}."
    own_code = [each for each in parts if each.kind == "between calls"]
    if seconds_in(own_code, "between calls") >= notable:
        amount = _amount(evidence, own_code)
        yield f"The program's own code between the calls takes {amount}: `cProfile` can divide it."
    if evidence.circumstances.validation and not evidence.counts.validations:
        yield "Validation has not run yet."
