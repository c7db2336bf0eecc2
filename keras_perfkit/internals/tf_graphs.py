"""Reading and changing the ops of a graph."""

import functools
from collections.abc import Callable
from typing import Any

from keras_perfkit.internals.lookup import of_tensorflow, private, private_module
from keras_perfkit.internals.tf_runtime import runtime_config, runtime_context


def called_graphs(op: Any) -> list[Any]:
    """The graphs of the branches of a conditional op, or of the function that a call op runs."""
    get_func_graph = of_tensorflow("ops.control_flow_util_v2", "get_func_graph")
    shapes = [each.shape for each in op.inputs[op.type.endswith("If") :]]
    names = (attribute.func.name for attribute in op.node_def.attr.values())
    return [get_func_graph(op, shapes, name) for name in names if name]


def add_flag_output(op: Any, extend: Callable[[Any, str, str], None]) -> Any:
    """Gives a call, conditional or loop a further boolean output, as their gradients do.

    `extend(graph, function, attribute)` must add it to a copy of each function that `op` calls. In
    a loop it is one more variable, which starts as true.
    """
    import tensorflow as tf

    util = control_flow_module()
    is_loop, is_call = op.type.endswith("While"), op.type.endswith("Call")
    shapes = [each.shape for each in op.inputs[not (is_loop or is_call) :]]

    def extended(function: str, attribute: str) -> str:
        graph = private(util, "get_func_graph")(op, shapes, function)
        extend(graph, function, attribute)
        graph.name = private(util, "unique_fn_name")("", function)
        return str(private(util, "create_new_tf_function")(graph))

    for attribute, value in op.node_def.attr.items():
        if value.func.name and not attribute.startswith("_"):
            private(op, "_set_func_attr")(attribute, extended(value.func.name, attribute))
        elif value.list.func:
            functions = [extended(each.name, attribute) for each in value.list.func]
            private(op, "_set_func_list_attr")(attribute, functions)
    outputs, scalar = list(op.outputs), tf.TensorShape([])
    dtypes = [*(each.dtype for each in outputs), tf.bool]
    private(op, "_set_type_list_attr")("T" if is_loop else "Tout", dtypes)
    if not is_call:
        output_shapes = [*(each.shape for each in outputs), scalar]
        private(op, "_set_shape_list_attr")("output_shapes", output_shapes)
    if is_loop:
        private(op, "_add_while_inputs")([tf.constant(True)])
    private(op, "_add_outputs")([tf.bool], [scalar])
    return op.outputs[-1]


def run_after(op: Any, other: Any) -> None:
    private(op, "_add_control_input")(other)


def written_resources(op: Any) -> list[Any]:
    return list(
        of_tensorflow("framework.auto_control_deps_utils", "get_read_write_resource_inputs")(op)[1]
    )


def held_dtype(handle: Any) -> Any:
    """That of the variable behind a handle. None for another resource."""
    import tensorflow as tf

    held = of_tensorflow("ops.resource_variable_ops", "get_eager_safe_handle_data")(handle)
    return tf.as_dtype(held.shape_and_type[0].dtype) if held and held.shape_and_type else None


def variables_reader(handles: list[Any]) -> Callable[[], list[Any]]:
    """Reads variables of one device in a single op, for which TensorFlow has no Python name."""
    dtypes = [held_dtype(each).as_datatype_enum for each in handles]
    execute = of_tensorflow("eager.execute", "execute")
    attributes = ("N", len(dtypes), "dtypes", dtypes)
    return lambda: execute(b"_ReadVariablesOp", len(dtypes), handles, attributes, runtime_context())


def written_variables(function: Any) -> list[tuple[Any, Any]]:
    """The handle and dtype of each variable that a concrete function may change."""
    return [
        (handle, dtype)
        for handle, inside in function.graph.captures
        if handle.dtype.name == "resource" and (dtype := held_dtype(handle))
        if any(each is inside for op in inside.consumers() for each in written_resources(op))
    ]


@functools.cache
def is_stateful_op(op_type: str) -> bool:
    definition = of_tensorflow("framework.op_def_registry", "get")(op_type)
    return definition is not None and bool(definition.is_stateful)


def optimize_graph(meta_graph: Any) -> Any:
    """The `GraphDef` that the graph optimizer makes of it, with this process's switches."""
    optimize = of_tensorflow("grappler.tf_optimizer", "OptimizeGraph")
    return optimize(runtime_config(), meta_graph, verbose=False)


def control_flow_module() -> Any:
    """Its flag `_DISABLE_LOWER_USING_SWITCH_MERGE` keeps a loop one op."""
    return private_module("tensorflow.python.ops.control_flow_util_v2")
