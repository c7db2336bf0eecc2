"""Computes the samples of a pipeline in memory once, and then shuffles and batches row numbers."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_perfkit.data.passes import untuned
from keras_perfkit.data.purity import is_pure
from keras_perfkit.data.stages import Stage, describe_as, portable_stages
from keras_perfkit.data.table_rows import TRANSPARENT, TableRows
from keras_perfkit.repairing.costs import bytes_of, is_costly
from keras_perfkit.repairing.rebuilding import can_rebuild, mapped, rebuilt
from keras_perfkit.system.memory_budget import Holder, room_bytes

# Stages that pick and order elements, whatever these hold.
ORDERING = {"shuffle", "repeat", "take", "skip", "shard", "assert_cardinality"}
_IN_MEMORY = {
    *("from_tensors", "from_tensor_slices", "range", "zip", "concatenate", "batch", "unbatch"),
    *("map", "filter", "window", "flat_map", *TRANSPARENT, *ORDERING - {"shuffle"}),
}
_BYTES_IN_A_PIECE, _MOST_ROWS_IN_A_PIECE = 8 * 2**20, 2048
# Larger samples are batched as fast as they are gathered.
_MOST_BYTES_IN_A_PLAIN_ROW = 4096
_ROUNDING = 1e-6


class Table(Holder):
    dataset: Any = None


@dataclass
class Recipe:
    """Stages from a source in memory to `last`. All lists are in the order of the pipeline.

    Attributes:
        source: The last stage before any shuffle or repeat.
        sample_maps: Those between it and the `batch`, and `batch_maps` those after that.
    """

    source: Stage
    ordering: list[Stage]
    sample_maps: list[Stage]
    batch: Stage
    batch_maps: list[Stage]
    last: Stage

    @property
    def rows(self) -> int | None:
        count = int(self.source.dataset.cardinality())
        return count if count >= 0 else None


def recipe_for(last: Stage) -> Recipe | None:
    """`last` must be the `batch` itself, or a costly `map` of batches."""
    stage, batch_maps = last, list[Stage]()
    if last.kind != "batch" and not (last.kind == "map" and is_costly(last)):
        return None
    while _is_pure_map(stage) or stage.kind in TRANSPARENT:
        batch_maps[:0] = [stage] * (stage.kind == "map")
        (stage,) = stage.inputs
    batch, between = stage, list[Stage]()
    if batch.kind != "batch" or (batch_maps and batch.attributes["drop_remainder"]):
        return None
    (stage,) = batch.inputs
    while not gives_the_same_each_time(stage):
        if not (_is_pure_map(stage) or stage.kind in ORDERING | TRANSPARENT):
            return None
        between.insert(0, stage)
        (stage,) = stage.inputs
    ordering = [each for each in between if each.kind in ORDERING]
    maps = [each for each in between if each.kind == "map"]
    recipe = Recipe(stage, ordering, maps, batch, batch_maps, last)
    return recipe if _keeps_the_order(ordering) and _is_worth_it(recipe) else None


def make_table(recipe: Recipe) -> Table | None:
    """None if it does not fit the budget, a map mixes samples, or the data has a fault."""
    table = Table()
    try:
        columns = _held_columns(recipe) or _computed_columns(recipe, table)
    except tf.errors.OpError:
        return None  # It comes again from the user's pipeline, at its step.
    if not columns:
        return None
    numbers, spec = tf.data.Dataset.range(len(columns[0])), recipe.last.dataset.element_spec
    for stage in (*recipe.ordering, recipe.batch):
        numbers = rebuilt(stage, [numbers])
    rows = TableRows(numbers, columns)
    table.dataset = mapped(numbers, rows.gather, spec).with_options(recipe.last.dataset.options())
    rows.describe(table.dataset)
    describe_as(table.dataset, portable_stages(numbers))
    return table


def _is_pure_map(stage: Stage) -> bool:
    return stage.kind == "map" and is_pure(stage.function)


def gives_the_same_each_time(last: Stage) -> bool:
    """And ends."""
    stages = (last, *last.upstream())
    if not all(s.kind in _IN_MEMORY and (not s.function or is_pure(s.function)) for s in stages):
        return False
    sources = (tf.nest.flatten(each.dataset.element_spec) for each in stages if not each.inputs)
    if any(isinstance(spec, tf.data.DatasetSpec) for specs in sources for spec in specs):
        return False
    has_a_repeat = any(each.kind == "repeat" for each in stages)
    return not has_a_repeat or (last.kind != "repeat" and int(last.dataset.cardinality()) >= 0)


def _keeps_the_order(ordering: list[Stage]) -> bool:
    """tf.data fuses a shuffle with a repeat right after it, so no two may become neighbours."""
    pairs = itertools.pairwise(ordering)
    fused = ((a, b) for a, b in pairs if (a.kind, b.kind) == ("shuffle", "repeat"))
    return all(map(can_rebuild, ordering)) and all(b.inputs == [a] for a, b in fused)


def _is_worth_it(recipe: Recipe) -> bool:
    before, after = (tf.nest.flatten(s.dataset.element_spec) for s in (recipe.batch, recipe.last))
    if not all(map(_has_rows, (*before, *after))):
        return False
    # Such a map may pad each batch to its longest sample.
    if recipe.batch_maps and not all(each.shape[1:].is_fully_defined() for each in after):
        return False
    computes = any(each.function for each in (recipe.last, *recipe.last.upstream()))
    return computes or _bytes_in_a_row(after) <= _MOST_BYTES_IN_A_PLAIN_ROW


def _has_rows(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.dtype != tf.variant and bool(spec.shape.rank)


def _bytes_in_a_row(specs: list[Any]) -> int:
    return sum(math.prod(n or 64 for n in each.shape[1:]) * each.dtype.size for each in specs)


def _held_columns(recipe: Recipe) -> list[Any]:
    """Those that the pipeline's source holds already, if nothing is computed from them."""
    if recipe.source.kind != "from_tensor_slices" or recipe.sample_maps or recipe.batch_maps:
        return []
    return list(recipe.source.attributes["tensors"])


def _computed_columns(recipe: Recipe, table: Table) -> list[Any]:
    samples = recipe.source.dataset
    for stage in recipe.sample_maps:
        samples = rebuilt(stage, [samples])
    row_bytes = max(_bytes_in_a_row(tf.nest.flatten(recipe.last.dataset.element_spec)), 1)
    # The pieces and the whole are held at once, for a moment.
    room = room_bytes() // 2
    if (recipe.rows or 0) * row_bytes > room:
        return []
    size = max(
        min(_BYTES_IN_A_PIECE // row_bytes, _MOST_ROWS_IN_A_PIECE), *recipe.batch.batch_sizes
    )
    pieces: list[list[Any]] = []
    for batch in untuned(samples.batch(size)):
        inputs = tf.nest.flatten(batch)
        pieces.append(_after_maps(recipe, inputs))
        table.bytes_held += int(sum(map(bytes_of, pieces[-1])))
        is_sound = not recipe.batch_maps or _treats_rows_alone(recipe, inputs, pieces)
        if table.bytes_held > room or not is_sound:
            return []
    return [tf.concat(column, 0) for column in zip(*pieces, strict=True)]


def _after_maps(recipe: Recipe, tensors: list[Any]) -> list[Any]:
    for stage in recipe.batch_maps:
        tensors = tf.nest.flatten(stage.function(*tensors))
    return tensors


def _treats_rows_alone(recipe: Recipe, inputs: list[Any], pieces: list[list[Any]]) -> bool:
    """Whether single rows, and a batch in another order, get what they got in the last piece."""
    outputs, count = pieces[-1], len(inputs[0])
    if any(len(each) != count for each in outputs):
        return False
    order = np.random.default_rng(len(pieces)).permutation(count)
    alone = ([row] for row in {order[-1], *(n for each in inputs for n in _extreme_rows(each))})
    for rows in (*alone, order[-2:], order[: recipe.batch.batch_sizes[0]]):
        again = _after_maps(recipe, [tf.gather(each, rows) for each in inputs])
        if not all(_is_same(a, tf.gather(b, rows)) for a, b in zip(again, outputs, strict=True)):
            return False
    return True


def _extreme_rows(tensor: Any) -> list[int]:
    """Those for which a batch's largest or smallest value is furthest from their own."""
    values = (tf.strings.length(tensor) if tensor.dtype == tf.string else tensor).numpy()
    rows = values.reshape(len(values), -1)
    return [int(rows.max(1).argmin()), int(rows.min(1).argmax())] if rows.size else []


def _is_same(one: Any, other: Any) -> bool:
    if one.shape != other.shape or not one.dtype.is_floating:
        return np.array_equal(one, other)
    return np.allclose(one, other, _ROUNDING, _ROUNDING * np.abs(other).max(initial=0))
