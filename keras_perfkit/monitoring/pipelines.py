"""What advice must know of the data that a `fit` trains or validates on."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_perfkit.auditing.data_rules import draws_anew
from keras_perfkit.data.stages import Stage, is_tf_dataset
from keras_perfkit.evidence.circumstances import DataKind
from keras_perfkit.messages.checks import runs_on_tensorflow

AFTER_A_CACHE = ("shuffle", "repeat")
_ONLY_REARRANGING = ("from_tensor_slices", "batch", "prefetch", "with_options", *AFTER_A_CACHE)


def kind_of(data: object) -> DataKind:
    """A source that we cannot change, such as a distributed dataset, counts as a generator."""
    if is_tf_dataset(data):
        return "tf.data"
    if isinstance(data, keras.utils.PyDataset):
        return "PyDataset"
    if _is_of_torch(data, "DataLoader"):
        return "DataLoader"
    is_of_grain = type(data).__module__.startswith("grain")
    is_a_stream = isinstance(data, Iterator) or hasattr(data, "element_spec") or is_of_grain
    return "generator" if is_a_stream else "arrays"


def workers_of(data: Any) -> int | None:
    """None for data that workers cannot share: each would repeat an `IterableDataset`."""
    if isinstance(data, keras.utils.PyDataset):
        return int(data.workers) if data.workers > 1 else 0
    is_indexed = kind_of(data) == "DataLoader" and data.batch_sampler is not None
    is_indexed = is_indexed and not _is_of_torch(data.dataset, "IterableDataset")
    return int(data.num_workers) if is_indexed else None


def _loads(stages: Iterable[Stage]) -> bool:
    return any(each.kind not in _ONLY_REARRANGING for each in stages)


def loads_before_a_cache(stages: list[Stage]) -> bool:
    return any(_loads(each.upstream()) for each in stages if each.kind == "cache")


def would_gain_from_a_cache(stages: list[Stage]) -> bool:
    is_in_memory = bool(stages) and not _loads(stages)
    return not is_in_memory and not any(s.kind == "cache" or _defies_a_cache(s) for s in stages)


def lookups_in_a_step(maps: list[Stage]) -> int:
    """Of the results that `accelerate` would remember. Samples in memory or files get a table."""
    if not (maps and any(each.reads_records for each in maps[-1].upstream())):
        return 0
    return math.prod(each.batch_sizes[0] for each in maps[-1].downstream() if each.kind == "batch")


def samples_to_draw_from(stages: list[Stage]) -> int | None:
    """If an epoch may read a part of them, and the next another part. None if not, or unknown."""
    if any(each.kind == "filter" for each in stages):
        return None
    for stage in stages:
        if stage.kind == "repeat" or (stage.kind == "take" and _is_shuffled_anew(stage)):
            before = list(stage.upstream())
            size = last_batch_size([each for each in stages if each in before]) or 1
            count = int(stage.inputs[0].dataset.cardinality())
            return count * size if count > 0 else None
    return None


def last_batch_size(stages: list[Stage]) -> int | None:
    return next((each.batch_sizes[0] for each in reversed(stages) if each.batch_sizes), None)


def remembered_maps(stages: list[Stage]) -> list[Stage]:
    if not (stages and runs_on_tensorflow()):
        return []
    from keras_perfkit.repairing.repair import is_worth_remembering

    return list(filter(is_worth_remembering, stages))


def _is_shuffled_anew(stage: Stage) -> bool:
    return any(each.attributes.get("reshuffle_each_iteration") for each in stage.upstream())


def _defies_a_cache(stage: Stage) -> bool:
    """A cache would freeze its random numbers or its function's shuffle, or grow for ever."""
    shuffles_inside = any("Shuffle" in op for op in stage.ops)
    return draws_anew(stage) or shuffles_inside or stage.kind in ("random", "counter", "scan")


def _is_of_torch(value: object, name: str) -> bool:
    classes = type(value).__mro__
    return any(each.__name__ == name and each.__module__.startswith("torch.") for each in classes)
