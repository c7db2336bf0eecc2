"""The functions of a loaded SavedModel, and edited copies of them."""

import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

from keras_perfkit.internals.lookup import local_of, of_tensorflow, private
from keras_perfkit.internals.traced_functions import functions_reached_from

# It takes the arguments and the captured tensors, as two lists.
FLAT_CALL = "_call_flat"
_SHAPES, _FOR_XLA, _GRADIENT = "_output_shapes", "_XlaMustCompile", "_gradient_op_type"
_LOADING = "saved_model.function_deserialization"


def concrete_function_class() -> Any:
    return of_tensorflow("eager.polymorphic_function.concrete_function", "ConcreteFunction")


def loaded_classes() -> tuple[type, type]:
    """Those of TensorFlow 2's functions, and of TensorFlow 1's."""
    return (
        of_tensorflow("saved_model.load", "_WrapperFunction"),
        of_tensorflow("eager.wrap_function", "WrappedFunction"),
    )


def picks_a_saved_trace(graph: Any) -> bool:
    """Whether it is the trace of a loaded `tf.function`."""
    return bool(getattr(graph, "name", "") == "restored_function_body")


def only_infers_shapes(graph: Any) -> bool:
    return str(getattr(graph, "name", "")).startswith("scratch_graph")


class Definitions:
    """Those of a function and of all that it calls. Editing them leaves the function as it is."""

    def __init__(self, function: Any) -> None:
        import tensorflow as tf

        function.add_to_graph(graph := tf.Graph())
        self._function, self._name = function, function.function_def.signature.name
        self._library = graph.as_graph_def(add_shapes=True).library

    def nodes_outside_xla(self, op_type: str) -> list["Node"]:
        bodies = self._reached(lambda each: not (_FOR_XLA in each.attr and each.attr[_FOR_XLA].b))
        return [Node(body, each) for body in bodies for each in body.node_def if each.op == op_type]

    def caller(self) -> Callable[[list[Any], list[Any]], Any]:
        """Runs them as `FLAT_CALL` does the function, and on the same resources."""
        load = of_tensorflow(_LOADING, "load_function_def_library")
        library, logger = type(self._library)(function=self._reached()), logging.getLogger("absl")
        logger.addFilter(_is_not_of_gradients)
        try:
            copies = load(library, load_shared_name_suffix="")
        finally:
            logger.removeFilter(_is_not_of_gradients)
        for op in (op for each in copies.values() for op in each.graph.get_operations()):
            if op.type == "IdentityN" and _GRADIENT in op.node_def.attr:
                op._gradient_function = _saved_gradient
        like, graph = self._function, copies[self._name].graph
        graph.variables, graph.structured_outputs = like.graph.variables, like.structured_outputs
        for ours, own in zip(graph.inputs, like.inputs, strict=True):
            of_tensorflow("ops.handle_data_util", "copy_handle_data")(own, ours)
        edited = concrete_function_class().from_func_graph(graph, like.function_type, {})
        call: Callable[[list[Any], list[Any]], Any] = private(edited, FLAT_CALL)
        return call

    def _reached(self, enters: Callable[[Any], bool] = lambda body: True) -> list[Any]:
        bodies = {each.signature.name: each for each in self._library.function if enters(each)}
        own = bodies.pop(self._name, None)
        return [] if own is None else [own, *functions_reached_from(own.node_def, bodies)]


class Node:
    """One op of a definition."""

    def __init__(self, body: Any, node: Any) -> None:
        self._body, self._node = body, node

    def attribute(self, name: str) -> Any:
        """A text, a list of integers or the number of a dtype."""
        default = next(a.default_value for a in _op_of(self._node).attr if a.name == name)
        value = self._node.attr.get(name, default)
        return value.s or value.type or list(value.list.i)

    def input_shape(self, place: int) -> Any:
        import tensorflow as tf

        name, _, output = self._node.input[place].partition(":")
        if not output:
            index = [each.name for each in self._body.signature.input_arg].index(name)
            return tf.TensorShape(self._body.attr["_input_shapes"].list.shape[index])
        source = next(each for each in self._body.node_def if each.name == name)
        return tf.TensorShape(source.attr[_SHAPES].list.shape[int(output.rpartition(":")[2])])

    def replace_by(self, graph: Any) -> None:
        """Its placeholders take this op's inputs, and its last op this one's name."""
        node, inputs, tensors = self._node, list(self._node.input), {}
        *steps, last = graph.as_graph_def().node
        for step in steps:
            if step.op == "Placeholder":
                tensors[step.name] = inputs.pop(0)
                continue
            # A 1D convolution has nodes of such names beside it already.
            name = f"{node.name}/keras_perfkit/{step.name}"
            added = self._body.node_def.add(name=name, op=step.op)
            added.input[:] = [tensors[each] for each in step.input]
            added.attr.MergeFrom(step.attr)
            tensors[step.name] = f"{added.name}:{_op_of(step).output_arg[0].name}:0"
        for name in set(node.attr) - {_SHAPES}:
            del node.attr[name]
        node.op, node.input[:] = last.op, [*(tensors[each] for each in last.input), *inputs]
        node.attr.MergeFrom(last.attr)


def _op_of(node: Any) -> Any:
    return of_tensorflow("framework.op_def_registry", "get")(node.op)


def _saved_gradient(op: Any, *slopes: Any) -> Any:
    """A custom gradient reads tensors of the function that it was loaded with, not the copy's."""
    import tensorflow as tf

    registered = of_tensorflow("framework.ops", "gradient_registry").lookup(op.get_attr(_GRADIENT))
    function = copy.copy(local_of(inspect.getclosurevars(registered).nonlocals, "func"))
    function.set_external_captures(
        [
            op.graph.get_tensor_by_name(each.name) if tf.is_symbolic_tensor(each) else each
            for each in function.captured_inputs
        ]
    )
    return of_tensorflow(_LOADING, "_gen_gradient_func")(function)(op, *slopes)


def _is_not_of_gradients(record: logging.LogRecord) -> bool:
    """The loader misses the custom gradients that the first load has registered."""
    return "unsaved custom gradients" not in record.getMessage()
