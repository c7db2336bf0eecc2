"""Looking inside traced TensorFlow functions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_perfkit.internals.tf_graphs import is_stateful_op


def _nodes(function: Any) -> Iterator[Any]:
    graph = function.graph.as_graph_def()
    bodies = (graph.node, *(callee.node_def for callee in graph.library.function))
    return (node for body in bodies for node in body)


def op_types(function: Any) -> set[str]:
    """The kinds of op in a concrete function and in those that it calls."""
    return {node.op for node in _nodes(function)}


def functions_called_by(node: Any) -> list[str]:
    # Those with an underscore are notes for TensorFlow's own use.
    attributes = (value for name, value in node.attr.items() if not name.startswith("_"))
    return [f.name for each in attributes for f in (each.func, *each.list.func) if f.name]


def functions_reached_from(nodes: Iterable[Any], functions: Mapping[str, Any]) -> list[Any]:
    """Those of these definitions that the nodes call, also through one another."""
    found: dict[str, Any] = {}
    waiting = list(nodes)
    for node in waiting:
        for name in (node.op, *functions_called_by(node)):
            if name in functions and name not in found:
                found[name] = functions[name]
                waiting += found[name].node_def
    return list(found.values())


def sources_of(node: Any) -> list[str]:
    """The nodes that give it values. An input that begins with ^ only orders two ops."""
    return [name.partition(":")[0] for name in node.input if not name.startswith("^")]


def work_of(function: Any) -> Counter[str | bytes]:
    """Counts its ops and its numbers, but for those that give new variables their first values."""
    graph = function.graph.as_graph_def()
    nodes = {node.name: node for node in graph.node}
    bodies = {callee.signature.name: callee.node_def for callee in graph.library.function}

    def initializes(node: Any) -> bool:
        return "VarIsInitializedOp" in (node.op, *(nodes[name].op for name in sources_of(node)))

    waiting = [each.op.name for each in function.graph.outputs]
    waiting += [n.name for n in graph.node if is_stateful_op(n.op) and not initializes(n)]
    needed = {}
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed[name] = nodes[name]
            waiting += sources_of(nodes[name])
    counted = list(needed.values())
    for node in counted:
        counted += [each for callee in functions_called_by(node) for each in bodies[callee]]
    return Counter(map(_what_it_does, counted))


def _what_it_does(node: Any) -> str | bytes:
    """Texts hold the names of tensors, which differ between traces."""
    is_number = node.op == "Const" and not node.attr["value"].tensor.string_val
    what: str | bytes = node.attr["value"].tensor.SerializeToString() if is_number else node.op
    return what


def draws_from_a_seeded_stream(function: Any) -> bool:
    """Such an op keeps its place in its kernel, and each trace has kernels of its own."""
    return any(
        node.attr["seed"].i or node.attr["seed2"].i
        for node in _nodes(function)
        if "seed2" in node.attr
    )


def is_stateful(function: Any) -> bool:
    """As tf.data's optimizer sees it: an `Assert` does not count, also inside a conditional."""
    stateful = filter(is_stateful_op, op_types(function))
    return not set(stateful) <= {"Assert", "If"}
