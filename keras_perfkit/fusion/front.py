"""Cuts the ops that XLA lacks off the front of a step, so that it can compile the rest."""

import re
from typing import Any

import tensorflow as tf

from keras_perfkit.data.purity import is_pure_op
from keras_perfkit.fusion.xla_fitness import draws_other_numbers_in_xla
from keras_perfkit.internals.tf_graphs import is_stateful_op
from keras_perfkit.internals.tf_kernels import xla_has_kernel
from keras_perfkit.internals.tf_subgraphs import Subgraphs

# Each gives a row's result from that row of one input, and cannot fail on what pads a stack.
_ON_EACH_ROW = re.compile(
    r"Identity|Cast|LookupTableFindV2|StringToHashBucket(Fast|Strong)?|Bucketize|ExpandDims"
)


class Front:
    """Those ops of a concrete function, with all that they are computed from.

    Attributes:
        obstacle: Why they cannot run before the rest, if so.
        takes_stacks: Whether they can take the rows of many batches at once.
    """

    def __init__(self, function: Any) -> None:
        self._function, graph = function, function.graph
        self._subgraphs, ops = Subgraphs(graph), graph.get_operations()
        lacked = [op.name for op in ops if self._is_lacked(op)]
        names = {node.name for node in self._subgraphs.nodes_for(lacked)}
        front = [op for op in ops if op.name in names and op.type not in ("Const", "Placeholder")]
        self.obstacle = next(filter(None, map(self._why_not_first, front)), None)

        self._inputs = [each for each in graph.inputs if each.name not in self._subgraphs.captures]
        self._effects = [op.name for op in ops if is_stateful_op(op.type) and op.name not in names]
        self._outputs = [each.name for each in graph.outputs]
        given = [*self._inputs, *(each for op in front for each in op.outputs)]
        rest = self._subgraphs.nodes_for([*self._outputs, *self._effects], [x.name for x in given])
        read = {each.name for n in rest for each in graph.get_operation_by_name(n.name).inputs}
        self._handed_on = [each.name for each in given if each.name in read]
        self._checks = [op.name for op in front if is_stateful_op(op.type)]
        self._sources = None if self.obstacle else self._sources_of_rows(front)
        self.takes_stacks = self._sources is not None

    @property
    def handed_on(self) -> list[Any]:
        """The specs of what `run_rest` takes."""
        tensors = map(self._function.graph.get_tensor_by_name, self._handed_on)
        return list(map(tf.TensorSpec.from_tensor, tensors))

    def run_front(self, batch: Any) -> list[Any]:
        """Gives what `run_rest` takes."""
        leaves = (x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None)
        given = {each.name: leaf for each, leaf in zip(self._inputs, leaves, strict=True)}
        return self._run(given, self._handed_on, self._checks)

    def run_on_a_stack(self, tensors: list[Any], length: int, start: Any, stop: Any) -> list[Any]:
        """As `run_front`, with the batches end to end. Only those from `start` to `stop` count."""
        wholes = [
            tf.reshape(each, [-1, *own.shape[1:]])
            for each, own in zip(tensors, self._inputs, strict=True)
        ]
        slots = [each.shape[0] // length for each in wholes]
        parts = [each[start * slot : stop * slot] for each, slot in zip(wholes, slots, strict=True)]
        given = {own.name: part for own, part in zip(self._inputs, parts, strict=True)}

        def in_place(rows: Any, spec: Any, source: int) -> Any:
            if rows is parts[source]:
                return wholes[source]
            margins = [start * slots[source], (length - stop) * slots[source]]
            padded = tf.pad(rows, [margins, *[[0, 0]] * (spec.shape.rank - 1)])
            return tf.ensure_shape(padded, [wholes[source].shape[0], *spec.shape[1:]])

        results = self._subgraphs.run(given, self._handed_on)
        return list(map(in_place, results, self.handed_on, self._sources or ()))

    def run_rest(self, tensors: list[Any]) -> Any:
        """Gives what the function does."""
        given = dict(zip(self._handed_on, tensors, strict=True))
        results = iter(self._run(given, self._outputs, self._effects))
        structure = self._function.structured_outputs
        return tf.nest.map_structure(lambda x: None if x is None else next(results), structure)

    def _run(self, given: dict[str, Any], wanted: list[str], effects: list[str]) -> list[Any]:
        """A copy of a conditional forgets the shapes of its outputs."""
        results = self._subgraphs.run(given, wanted, effects)
        for name, result in zip(wanted, results, strict=True):
            result.set_shape(self._function.graph.get_tensor_by_name(name).shape)
        return results

    def _sources_of_rows(self, front: list[Any]) -> list[int] | None:
        """For each tensor that is handed on, the number of the input whose rows it comes from."""
        if not all(each.shape.rank for each in self._inputs):
            return None
        sources = {each.name: number for number, each in enumerate(self._inputs)}
        for op in front:
            rows = [each for each in op.inputs if each.name in sources]
            if not (len(rows) == 1 and _takes_rows_alone(op, rows[0])):
                return None
            sources[op.outputs[0].name] = sources[rows[0].name]
        return [sources[name] for name in self._handed_on]

    def _is_lacked(self, op: Any) -> bool:
        kinds = self._subgraphs.op_types_in(op.name)
        if draws_other_numbers_in_xla(kinds) or not all(map(xla_has_kernel, kinds)):
            return True
        # It does take the constant message of an `Assert`.
        return any(each.dtype == tf.string and each.op.type != "Const" for each in op.inputs)

    def _why_not_first(self, op: Any) -> str | None:
        """A step that fails its checks is undone, and then runs again on Keras's function."""
        if not any(map(self._may_write, (op, *op.control_inputs))):
            return None
        return f"an op that XLA lacks depends on {op.name!r}, which must keep its turn"

    def _may_write(self, op: Any) -> bool:
        kinds = self._subgraphs.op_types_in(op.name)
        return any(is_stateful_op(each) and not is_pure_op(each) for each in kinds)


def _takes_rows_alone(op: Any, rows: Any) -> bool:
    if not _ON_EACH_ROW.fullmatch(op.type):
        return False
    if op.type == "ExpandDims":
        axis = tf.get_static_value(op.inputs[1])
        return axis is not None and bool(axis % (rows.shape.rank + 1))
    is_lookup = op.type == "LookupTableFindV2"
    # A table may have several numbers for each key, or a default for each row.
    is_plain = not is_lookup or (rows is op.inputs[1] and op.inputs[2].shape.rank == 0)
    return is_plain and op.outputs[0].shape == rows.shape
