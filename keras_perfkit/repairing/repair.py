"""Decides, from a pipeline's end to its sources, which stages to make anew."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_perfkit.data import read_ahead
from keras_perfkit.data.purity import is_pure, is_pure_op
from keras_perfkit.data.stages import Stage, describe_as, portable_stages, read_stages
from keras_perfkit.internals.tf_subgraphs import Subgraphs
from keras_perfkit.repairing.costs import is_costly
from keras_perfkit.repairing.file_table import FileTable, TwinForEachPass, file_table_for
from keras_perfkit.repairing.images import with_faster_image_ops
from keras_perfkit.repairing.memos import ElementMemo, Memo, RowMemo
from keras_perfkit.repairing.rebuilding import can_rebuild, inlined, mapped, rebuilt, specs_of
from keras_perfkit.repairing.tables import ORDERING, Recipe, make_table, recipe_for

_BATCHING = ("batch", "padded_batch", "rebatch")


@dataclass(frozen=True)
class Repaired:
    """A stage's twin.

    Attributes:
        numbers: Those of the rows that `dataset` takes from its only holder, a `FileTable`.
        when_full: A simpler twin, for a pass in which that holder has every row.
        unmapped: What `dataset` gives to its last stage, a pure map that `map_again` makes.
    """

    dataset: Any
    holders: tuple[Any, ...] = ()
    numbers: Any = None
    when_full: "Repaired | None" = None
    unmapped: Any = None
    map_again: Callable[[Any], Any] | None = None

    def for_whole_passes(self) -> Any:
        if self.when_full is None:
            return self.dataset
        return TwinForEachPass(self.holders[0], self.dataset, self.when_full.dataset)

    @property
    def memos(self) -> list[Memo | FileTable]:
        """Those that must be told of each pass."""
        return [each for each in self.holders if isinstance(each, Memo | FileTable)]


@dataclass(frozen=True)
class Need:
    """What the run is likely to read. `batches` is None if it reads each pass to its end."""

    passes: float
    batches: float | None = None
    may_compile: bool = False

    @property
    def is_repeated(self) -> bool:
        return self.passes >= 2


_ByDataset = weakref.WeakKeyDictionary[Any, Repaired | None]


class Repairs:
    """Each lives as long as the user's dataset that it stands for, so a later `fit` has it too."""

    def __init__(self) -> None:
        # What was made for a single pass, and for several.
        self._once, self._often = (_ByDataset() for _ in range(2))

    @property
    def bytes_held(self) -> int:
        made = filter(None, (*self._once.values(), *self._often.values()))
        holders = {holder for each in made for holder in each.holders}
        return sum(each.bytes_held for each in holders)

    def has(self, dataset: Any) -> bool:
        return dataset in self._often

    def clear(self) -> None:
        self._once.clear()
        self._often.clear()

    def of(self, dataset: Any, need: Need) -> Repaired | None:
        """None if there is nothing to gain."""
        if dataset in (made := self._made_for(dataset, need)):
            return made[dataset]
        with tf.device("CPU:0"):
            return self._repair(read_stages(dataset)[-1], need)

    def _made_for(self, dataset: Any, need: Need) -> "_ByDataset":
        return self._often if need.is_repeated or self.has(dataset) else self._once

    def _repair(self, stage: Stage, need: Need) -> Repaired | None:
        if stage.dataset not in (made := self._made_for(stage.dataset, need)):
            repaired = _as_table(stage, need) or self._as_faster_map(stage, need)
            repaired = repaired or self._as_faster_augmentation(stage, need)
            made[stage.dataset] = repaired or self._on_repaired_inputs(stage, need)
        return made[stage.dataset]

    def _on_repaired_inputs(self, stage: Stage, need: Need) -> Repaired | None:
        inputs = [self._repair(each, need) for each in stage.inputs] if can_rebuild(stage) else []
        if not any(inputs):
            return None
        parts = [
            new or Repaired(old.dataset) for new, old in zip(inputs, stage.inputs, strict=True)
        ]
        repaired, when_full = _after(stage, parts), parts[0].when_full
        # Two twins of a stage that draws would each have a stream of their own.
        if when_full and len(parts) == 1 and (not stage.function or is_pure(stage.function)):
            return replace(repaired, when_full=_after(stage, [when_full]))
        return repaired

    def _as_faster_augmentation(self, stage: Stage, need: Need) -> Repaired | None:
        """It draws the same numbers from the same variables, and in the same order."""
        if stage.kind != "map" or not need.may_compile:
            return None
        elements = need.batches or need.passes * max(int(stage.dataset.cardinality()), 1)
        if (function := with_faster_image_ops(stage, elements)) is None:
            return None
        before = self._repair(stage.inputs[0], need) or Repaired(stage.inputs[0].dataset)
        calls = stage.attributes.get("num_parallel_calls")
        dataset = mapped(before.dataset, function, stage.dataset.element_spec, calls)
        describe_as(dataset, portable_stages(stage.dataset))
        return Repaired(dataset, before.holders)

    def _as_faster_map(self, last: Stage, need: Need) -> Repaired | None:
        """Pure maps in a row become one, which ends with a costly one."""
        if not (_is_pure_map(last) and is_costly(last)):
            return None
        maps = [last]
        while _is_pure_map(maps[0].inputs[0]):
            maps.insert(0, maps[0].inputs[0])
        (source,), function = maps[0].inputs, _joined(maps)
        may_read_ahead = not read_ahead.would_show([source, *source.upstream()])
        is_parallel = any(each.is_parallel for each in maps)
        calls = tf.data.AUTOTUNE if is_parallel or may_read_ahead else None
        if need.is_repeated and (table := _as_file_table(last, function, source, need, calls)):
            return table
        memo = _memo_for(function, source) if need.is_repeated else None
        if not memo and (all(each.is_parallel for each in maps) or not may_read_ahead):
            return None
        before = self._repair(source, need) or Repaired(source.dataset)
        apply = functools.partial(
            mapped,
            function=memo or function,
            output_spec=last.dataset.element_spec,
            parallel_calls=calls,
        )
        dataset, holders = apply(before.dataset), (*before.holders, *filter(None, [memo]))
        # What a memo reads and writes does not show in the elements.
        describe_as(dataset, portable_stages(last.dataset))
        return Repaired(dataset, holders, unmapped=before.dataset, map_again=apply)


def _after(stage: Stage, inputs: list[Repaired]) -> Repaired:
    first = inputs[0]
    if first.numbers is not None and stage.kind in {*ORDERING, "batch"}:
        return _from_rows(stage, first.holders[0], rebuilt(stage, [first.numbers]))
    # tf.data maps the elements that it skips. With `ignore_errors`, their faults move the split.
    later = (each.kind for each in stage.downstream())
    if first.map_again and stage.kind == "skip" and "ignore_errors" not in later:
        dataset = first.map_again(rebuilt(stage, [first.unmapped]))
        describe_as(dataset, portable_stages(stage.dataset))
        return Repaired(dataset, first.holders)
    dataset = rebuilt(stage, [each.dataset for each in inputs])
    return Repaired(dataset, tuple(holder for each in inputs for holder in each.holders))


def _from_rows(stage: Stage, table: FileTable, numbers: Any) -> Repaired:
    dataset = table.elements(numbers, stage.dataset.element_spec)
    describe_as(dataset, portable_stages(stage.dataset))
    return Repaired(dataset, (table,), numbers)


def _as_file_table(
    last: Stage, function: Any, source: Stage, need: Need, parallel_calls: Any
) -> Repaired | None:
    """`function` does the work of the maps from `source` to `last`."""
    batch_size = math.prod(max(each.batch_sizes, default=1) for each in last.downstream())
    rows_read = (need.batches or math.inf) * batch_size
    if _reads_files_unseen(function) or not (made := file_table_for(function, source, rows_read)):
        return None
    table, numbers = made
    filling = _from_rows(last, table, table.filling(numbers, parallel_calls))
    return replace(filling, when_full=_from_rows(last, table, numbers))


def _as_table(stage: Stage, need: Need) -> Repaired | None:
    recipe = recipe_for(stage)
    table = make_table(recipe) if recipe and _repays(recipe, need) else None
    return Repaired(table.dataset, (table,)) if table else None


def _repays(recipe: Recipe, need: Need) -> bool:
    """A table is computed whole, so the run must read about twice as many rows."""
    in_a_pass = int(recipe.batch.dataset.cardinality())
    if need.batches is None and (recipe.rows is None or in_a_pass < 0):
        # A `take` or `shard` after the shuffle may leave most rows unread.
        return need.is_repeated and all(s.kind in ("shuffle", "repeat") for s in recipe.ordering)
    batches = need.passes * in_a_pass if need.batches is None else need.batches
    return recipe.rows is not None and batches * recipe.batch.batch_sizes[0] >= 2 * recipe.rows


def is_worth_remembering(stage: Stage) -> bool:
    """And within a twin's reach."""
    is_one = _is_pure_map(stage) and is_costly(stage) and _may_have_a_memo(stage.function, stage)
    return is_one and all(map(can_rebuild, stage.downstream()))


def _is_pure_map(stage: Stage) -> bool:
    return stage.kind == "map" and is_pure(stage.function, but_for=("ReadFile",))


def _joined(maps: list[Stage]) -> Any:
    """One concrete function, with the ops of each at its top."""
    if len(maps) == 1:
        return maps[0].function

    @tf.function(autograph=False)
    def run(*tensors: Any) -> list[Any]:
        for stage in maps:
            tensors = tuple(inlined(stage.function, tensors))
        return list(tensors)

    return run.get_concrete_function(*specs_of(maps[0].function))


def _may_have_a_memo(function: Any, source: Stage) -> bool:
    tensors = (*specs_of(function), *function.outputs)
    if any(each.dtype in (tf.variant, tf.resource) for each in tensors):
        return False
    return not (any(map(_draws, (source, *source.upstream()))) or _reads_files_unseen(function))


def _memo_for(function: Any, source: Stage) -> Memo | None:
    if not _may_have_a_memo(function, source):
        return None
    before, inputs = [source, *source.upstream()], specs_of(function)
    batchers = (each for each in before if each.kind in _BATCHING)
    if not any(s.kind == "shuffle" for batcher in batchers for s in batcher.upstream()):
        return ElementMemo(function)
    has_rows = all(t.shape.rank and t.shape[0] is None for t in (*inputs, *function.outputs))
    if not has_rows or "ReadFile" in {op.type for op in function.graph.get_operations()}:
        return None
    is_even = all(each.shape[1:].is_fully_defined() for each in (*inputs, *function.outputs))
    fits = all(each.dtype in RowMemo.DTYPES for each in function.outputs)
    return (
        RowMemo(function) if is_even and fits and not _takes_a_batch_s_extreme(function) else None
    )


def _takes_a_batch_s_extreme(function: Any) -> bool:
    """It may be the same in most batches, so that no check would meet one in which it is not."""
    for op in function.graph.get_operations():
        if op.type in ("Max", "Min") and op.inputs[0].dtype not in (tf.int32, tf.int64):
            axes = tf.get_static_value(op.inputs[1])
            if axes is None or not np.all(axes % (op.inputs[0].shape.rank or 1)):
                return True
    return False


def _draws(stage: Stage) -> bool:
    """Then no element comes twice. Python may give the same ones again, and a shuffle does."""
    impure = (op for op in stage.ops if not is_pure_op(op))
    return stage.kind == "map" and any("Random" in op or "Sample" in op for op in impure)


def _reads_files_unseen(function: Any) -> bool:
    """In a loop, a branch or a call, from where their content cannot go into the key."""
    subgraphs = Subgraphs(function.graph)
    others = (op for op in function.graph.get_operations() if op.type != "ReadFile")
    return any("ReadFile" in subgraphs.op_types_in(op.name) for op in others)
