"""Notes the batches that make a `fit` trace or compile again, and keeps two for rehearsals."""

import math
from typing import Any

import keras

from keras_perfkit.data.shapes import shape_of
from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.records.timing import Retracing

_PARTS = ("x", "y", "sample_weight")


class BatchWatch(Observer):
    """`spec` names the sizes that may vary, for batches that never pass through Python."""

    job = "Watching for retracing"
    can_wait = True

    def __init__(self, spec: Any) -> None:
        self.first_batch: Any = None
        self.largest_batch: Any = None
        self.batch_size = 0
        self._spec = spec
        self._count = self._steps = 0
        # For each tensor, the least and the greatest size along each axis.
        self._bounds: dict[str, list[tuple[int, int]]] = {}

    def execution_ended(self, execution: Execution) -> None:
        if not execution.is_warm_up:
            return
        if self.batch_size:
            self._count += 1
            self._steps += len(execution.steps)
        else:
            self.first_batch = execution.batch
            self.batch_size = max(execution.samples // len(execution.steps), 1)
        self.largest_batch = max(self.largest_batch, execution.batch, key=_elements)
        for name, shape in _named_shapes(execution.batch).items():
            sizes = [size or 0 for size in shape]
            known = self._bounds.get(name) or list(zip(sizes, sizes, strict=True))
            self._bounds[name] = [
                (min(low, size), max(high, size))
                for (low, high), size in zip(known, sizes, strict=False)
            ]

    def drop_batches(self) -> None:
        self.first_batch = self.largest_batch = None

    def retracing(self) -> Retracing:
        shapes = {
            name: [str(low) if low == high else f"{low} to {high}" for low, high in bounds]
            for name, bounds in self._bounds.items()
        } or {
            name: ["batch", *(str(size or "any") for size in shape[1:])]
            for name, shape in _named_shapes(self._spec).items()
        }
        changing = [
            f"{name}: ({', '.join(sizes)})"
            for name, sizes in shapes.items()
            if any(" to " in size or size == "any" for size in sizes)
        ]
        return Retracing(self._count, self._steps, tuple(changing))


def _elements(batch: Any) -> int:
    return sum(math.prod(size or 0 for size in shape) for shape in _named_shapes(batch).values())


def _named_shapes(batch: Any) -> dict[str, list[int | None]]:
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    return {
        name + "".join(f"[{key!r}]" for key in path): list(shape_of(leaf))
        for name, part in zip(_PARTS, parts, strict=False)
        for path, leaf in keras.tree.flatten_with_path(part)
        if shape_of(leaf)
    }
