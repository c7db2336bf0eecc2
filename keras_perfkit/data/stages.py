"""Reads a tf.data pipeline as it was written, without running it."""

import copy
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_perfkit.internals.tf_data import dataset_parts
from keras_perfkit.internals.traced_functions import draws_from_a_seeded_stream, op_types

_READER = re.compile(r"TFRecord|TextLine|FixedLengthRecord|Csv|CSV")
_WRITER = re.compile(r"(Cache|Snapshot)Dataset")
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_ORIGINALS = "keras_perfkit_original_stages"
_KIND_OF_CLASS = {
    "ParallelMap": "map",
    "ParallelInterleave": "interleave",
    "ParallelBatch": "batch",
    "Tensor": "from_tensors",
    "TensorSlice": "from_tensor_slices",
    "Options": "with_options",
}


@dataclass(eq=False)
class Stage:
    """One call in a pipeline.

    Attributes:
        kind: The `tf.data.Dataset` method, such as "map", or the class of a file reader.
        where: The kind and the position, counted from the source, such as "map (stage 3)".
        attributes: What tf.data kept of the arguments.
        function: The traced function of a `map`, `filter` or the like.
        ops: The kinds of op in that function.
        is_seeded: Whether it draws seeded random numbers, and goes on with them in the next pass.
        has_static_input: Whether the shapes of what it takes are fully known.
    """

    dataset: Any
    kind: str
    where: str
    inputs: list["Stage"]
    is_parallel: bool
    attributes: dict[str, Any]
    function: Any
    ops: set[str]
    is_seeded: bool
    has_static_input: bool
    consumers: list["Stage"] = field(default_factory=list)

    def upstream(self) -> Iterator["Stage"]:
        return _reachable(self, "inputs")

    def downstream(self) -> Iterator["Stage"]:
        return _reachable(self, "consumers")

    @property
    def batch_sizes(self) -> list[int]:
        """Empty unless this stage makes batches. `rebatch` may take several sizes in turn."""
        if self.kind not in ("batch", "padded_batch", "rebatch"):
            return []
        sizes = self.attributes.get("batch_size", self.attributes.get("batch_sizes", ()))
        return list(map(int, np.ravel(sizes)))

    @property
    def may_write_files(self) -> bool:
        """Of a cache inside a function, or of one from `portable_stages`, the place is unknown."""
        if self.kind == "cache":
            return bool(self.attributes.get("filename") != "")
        return self.kind == "snapshot" or any(map(_WRITER.match, self.ops))

    @property
    def calls_python(self) -> bool:
        return self.kind == "from_generator" or bool(self.ops & PYTHON_OPS)

    @property
    def reads_records(self) -> bool:
        return any(map(_READER.match, (self.kind, *self.ops)))


def _reachable(start: Stage, direction: str) -> Iterator[Stage]:
    seen, waiting = {start}, [start]
    while waiting:
        for stage in getattr(waiting.pop(), direction):
            if stage not in seen:
                seen.add(stage)
                waiting.append(stage)
                yield stage


def is_tf_dataset(data: Any) -> bool:
    """Without importing TensorFlow: if nobody has, it cannot be one."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(data, tf.data.Dataset)


def stages_of(data: Any) -> list[Stage]:
    """Empty for data that is no tf.data pipeline."""
    return read_stages(data) if is_tf_dataset(data) else []


def read_stages(dataset: Any, *, sees_originals: bool = False) -> list[Stage]:
    """Every stage, each after those that feed it.

    A dataset that was rebuilt from its graph is a single stage. With `sees_originals` it is those
    that `describe_as` was given, which have neither `dataset` nor `function`.
    """
    stages: dict[int, Stage] = {}

    def read(dataset: Any) -> Stage:
        if id(dataset) in stages:
            return stages[id(dataset)]
        if sees_originals and (originals := copy.deepcopy(vars(dataset).get(_ORIGINALS))):
            stages.update({id(each): each for each in originals[:-1]})
            return stages.setdefault(id(dataset), originals[-1])
        parts = dataset_parts(dataset)
        kind = _kind_of(parts.class_name)
        ops = op_types(parts.function) if parts.function else set()
        sources, function = parts.inputs, parts.function
        if kind == "flat_map" and "GeneratorDataset" in ops and _starts_generator(sources[0]):
            kind, sources, function, ops = "from_generator", [], None, set()
        if kind in ("unbatch", "rebatch"):
            sources = [_before_tf_data_s_own_stages(sources[0])]
        inputs = list(map(read, sources))
        stage = stages[id(dataset)] = Stage(
            dataset=dataset,
            kind=kind,
            where=f"{kind} (stage {len(stages) + 1})",
            inputs=inputs,
            is_parallel=parts.class_name.startswith("Parallel"),
            attributes=parts.attributes,
            function=function,
            ops=ops,
            is_seeded=_is_seeded(parts.attributes, function),
            has_static_input=all(map(_is_static, sources)),
        )
        for source in inputs:
            source.consumers.append(stage)
        return stage

    read(dataset)
    return list(stages.values())


def portable_stages(dataset: Any) -> list[Stage]:
    """The stages without what cannot be pickled."""
    stages = read_stages(dataset, sees_originals=True)
    for stage in stages:
        stage.dataset = stage.function = None
        stage.attributes = {"batch_size": stage.batch_sizes}
    return stages


def describe_as(dataset: Any, stages: list[Stage]) -> None:
    vars(dataset)[_ORIGINALS] = stages


def _is_seeded(attributes: dict[str, Any], function: Any) -> bool:
    if function is not None:
        return draws_from_a_seeded_stream(function)
    goes_on = attributes.get("reshuffle_each_iteration", attributes.get("rerandomize"))
    return bool(goes_on and any(int(attributes[name]) for name in ("seed", "seed2")))


def _is_static(dataset: Any) -> bool:
    import tensorflow as tf

    specs = tf.nest.flatten(dataset.element_spec)
    return all(isinstance(each, tf.TensorSpec) and each.shape.is_fully_defined() for each in specs)


def _kind_of(class_name: str) -> str:
    name = re.sub(r"Dataset(V[12])?$", "", class_name)
    if _READER.match(name):
        return f"{name}Dataset"
    return _KIND_OF_CLASS.get(name) or re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


def _before_tf_data_s_own_stages(dataset: Any) -> Any:
    """To split a batch, it first adds a `map` to plain tensors, and a stage to name them."""
    parts = dataset_parts(dataset)
    is_its_own = parts.class_name == "RestructuredDataset"
    return dataset_parts(parts.inputs[0]).inputs[0] if is_its_own else dataset


def _starts_generator(dataset: Any) -> bool:
    """`from_generator` is a `flat_map` over a single dummy element."""
    return dataset_parts(dataset).class_name == "TensorDataset"
