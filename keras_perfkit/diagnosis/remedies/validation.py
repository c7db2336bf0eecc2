"""Advice on slow validation."""

import math
from collections.abc import Iterator

from keras_perfkit.evidence import validation
from keras_perfkit.evidence.circumstances import Validation
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.records.diagnosis import Advice

_EPOCHS_BETWEEN = 5
_LARGEST_BATCH = 1024
# Without gradients, a batch this many times the training one still fits in memory.
_SAFE_GROWTH = 4
# So does any batch whose ops take no longer than this.
_MS_OF_A_SMALL_BATCH = 20.0
_SHARES = ("validation starts", "validation calls", "validation ops", "validation input")


def for_validation(evidence: Evidence) -> Iterator[Advice]:
    setup, counts = evidence.circumstances.validation, evidence.counts
    if counts.calls and counts.inference_batches > counts.inferences and not setup:
        yield _between_calls(evidence)
    if not setup or not counts.validation_batches:
        return
    if setup.may_grow and setup.batch_size:
        yield _in_larger_batches(evidence, setup, setup.batch_size)
    yield from _with_less_loading(evidence, setup)
    if setup.is_every_epoch and (epochs := evidence.epochs_by_the_end) > 1 and counts.calls == 1:
        forecast = Forecast(evidence)
        forecast.scale(math.ceil(epochs / _EPOCHS_BETWEEN) / epochs, *_SHARES)
        yield Advice(
            f"Validate every {_EPOCHS_BETWEEN} epochs, and after the last.",
            f"validation_freq = [*range({_EPOCHS_BETWEEN}, epochs, {_EPOCHS_BETWEEN}), epochs]",
            forecast.gain,
            remedies={"validation_freq": _EPOCHS_BETWEEN},
            side_effect="Early stopping, checkpoints and schedules then see fewer `val_` logs.",
            changes_learning=True,
        )


def _between_calls(evidence: Evidence) -> Advice:
    forecast = Forecast(evidence)
    forecast.scale(1 / _EPOCHS_BETWEEN, *_SHARES)
    data = "x, y, batch_size=256" if evidence.circumstances.data_kind == "arrays" else "data"
    return Advice(
        f"Call `evaluate` and `predict` on fewer samples, or only in every {_EPOCHS_BETWEEN}th "
        "turn of the loop. If their batches are small, try larger ones first.",
        f"logs = model.evaluate({data}, steps=10)  # likewise with your own data",
        forecast.gain,
        side_effect="Whatever the loop decides by their results then changes.",
        changes_learning=True,
    )


def _in_larger_batches(evidence: Evidence, setup: Validation, present: int) -> Advice:
    ms_a_sample = validation.validation_shares(evidence)["ops"] * validation.batch_ms(evidence)
    small = min(_MS_OF_A_SMALL_BATCH * present / max(ms_a_sample, 1e-6), _LARGEST_BATCH)
    safe = _SAFE_GROWTH * (evidence.circumstances.batch_size or 1)
    size = max(2 ** int(math.log2(max(small, safe))), present)
    batches = round(evidence.counts.validation_batches / evidence.counts.validations)
    forecast = Forecast(evidence)
    forecast.scale(math.ceil(batches * present / size) / batches, "validation calls")
    is_arrays = setup.data_kind == "arrays"
    return Advice(
        f"Validate in batches of {size:,}. The logs stay the same.",
        f"validation_batch_size = {size}"
        if is_arrays
        else f"validation_data = validation_data.rebatch({size})",
        forecast.gain,
        remedies={"validation_batch_size": size},
    )


def _with_less_loading(evidence: Evidence, setup: Validation) -> Iterator[Advice]:
    forecast = Forecast(evidence)
    validations = evidence.counts.validations * evidence.growth_of_validation
    forecast.scale(1 / max(validations, 1), "validation input")
    if not setup.may_cache:
        return
    code = "validation_data = validation_data.cache()"
    if setup.data_kind == "PyDataset":
        code = (
            "class Kept(keras.utils.PyDataset):\n"
            "    num_batches = validation_data.num_batches\n"
            "    batches = list(map(validation_data.__getitem__, range(num_batches)))\n"
            "    __getitem__ = batches.__getitem__\n"
            "validation_data = Kept()"
        )
    yield Advice(
        "Keep the validation batches in memory, if they fit.",
        code,
        forecast.gain,
        remedies={"cache_validation": True},
        side_effect="Each validation then sees the batches of the first."
        if setup.may_differ
        else None,
    )
