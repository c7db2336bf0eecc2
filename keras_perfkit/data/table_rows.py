"""Tells a reader of a dataset that its batches are rows of a table, which it may gather itself."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_perfkit.data.stages import read_stages

TRANSPARENT = {"prefetch", "with_options"}
_NOTE = "keras_perfkit_table_rows"
BYTES_OF_AN_EMPTY_STRING = 24


@dataclass
class TableRows:
    """`numbers` is a dataset with those of each batch's rows, and `columns` are flat."""

    numbers: Any
    columns: list[Any]

    def describe(self, dataset: Any) -> None:
        vars(dataset)[_NOTE] = self

    @staticmethod
    def of(dataset: Any) -> "TableRows | None":
        last = (each for each in reversed(read_stages(dataset)) if _says_more(each))
        rows: TableRows | None = vars(next(last).dataset).get(_NOTE)
        return rows

    def gather(self, numbers: Any) -> list[Any]:
        with tf.device("CPU:0"):
            return [tf.gather(each, numbers) for each in self.columns]

    @functools.cached_property
    def most_bytes_in_a_row(self) -> int:
        return sum(math.prod(each.shape[1:]) * _most_bytes_of_one(each) for each in self.columns)


def _says_more(stage: Any) -> bool:
    return _NOTE in vars(stage.dataset) or stage.kind not in TRANSPARENT


def _most_bytes_of_one(column: Any) -> int:
    if column.dtype != tf.string:
        return int(column.dtype.size)
    return BYTES_OF_AN_EMPTY_STRING + int(tf.strings.length(column).numpy().max(initial=0))
