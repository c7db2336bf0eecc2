"""Runs a part of a traced graph inside another."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from keras_perfkit.internals.traced_functions import functions_reached_from, sources_of

# The Python classes name a table that can change "table_...".
_STATIC_TABLE = re.compile(r'name="(\d+|hash_table)[^"]*".*type="tensorflow::lookup::')


def resource_kind(handle: Any) -> Literal["variable", "static table"] | None:
    """Of an eager handle, which tells its kind only in its text."""
    text = repr(handle)
    if 'type="tensorflow::Var"' in text:
        return "variable"
    return "static table" if _STATIC_TABLE.search(text) else None


class Subgraphs:
    """Of one graph, which must not grow any more."""

    def __init__(self, graph: Any) -> None:
        self._definition = graph.as_graph_def()
        self._nodes = {node.name: node for node in self._definition.node}
        self._functions = {each.signature.name: each for each in self._definition.library.function}
        self.captures = {inside.name: outside for outside, inside in graph.captures}

    def nodes_for(self, names: Iterable[str], given: Iterable[str] = ()) -> list[Any]:
        """What these tensors or ops are computed from, back to those `given`, in their order."""
        ends = set(map(_node_name, given))
        needed, waiting = set(), list(map(_node_name, names))
        while waiting:
            if (name := waiting.pop()) not in needed and name not in ends:
                needed.add(name)
                waiting += sources_of(self._nodes[name])
        return [node for name, node in self._nodes.items() if name in needed]

    def op_types_in(self, name: str) -> set[str]:
        """That of one op, and those in the functions that it calls."""
        node = self._nodes[name]
        functions = functions_reached_from([node], self._functions)
        inner = (each.op for function in functions for each in function.node_def)
        return {node.op, *inner}

    def run(
        self, given: Mapping[str, Any], wanted: list[str], ops: Iterable[str] = ()
    ) -> list[Any]:
        """Adds to the present graph what computes the tensors `wanted`, and `ops` beside them."""
        import tensorflow as tf

        nodes = self.nodes_for([*wanted, *ops], [*given, *self.captures])
        names, part = {node.name for node in nodes}, tf.compat.v1.GraphDef()
        read = {_tensor_name(each) for node in nodes for each in _data_inputs(node)}
        values = {**self.captures, **given}
        capture = tf.compat.v1.get_default_graph().capture
        inputs = {name: capture(values[name]) for name in sorted(read & values.keys())}
        part.versions.CopyFrom(self._definition.versions)
        part.library.function.extend(functions_reached_from(nodes, self._functions))
        for node in nodes:
            part.node.append(node)
            kept = [each for each in node.input if each[0] != "^" or each[1:] in names]
            part.node[-1].input[:] = kept
            part.node[-1].attr.pop("_class", None)
        computed = [name for name in wanted if name not in values]
        results = tf.graph_util.import_graph_def(part, inputs, computed, name="part")
        values.update(zip(computed, results or (), strict=True))
        return [values[name] for name in wanted]

    def signature(self, nodes: list[Any], given: list[str]) -> Iterator[bytes]:
        """Equal for two traces that compute the same, from the same captured objects."""
        numbers = {_node_name(name): f"given {n}" for n, name in enumerate(given)}
        numbers |= {_node_name(name): str(id(each)) for name, each in self.captures.items()}
        for count, node in enumerate(each for each in nodes if each.name not in numbers):
            numbers[node.name] = f"#{count}"
            sources = map(_tensor_name, _data_inputs(node))
            named = (numbers[_node_name(each)] + each[each.index(":") :] for each in sources)
            yield " ".join([node.op, *named]).encode()
            for name in sorted(each for each in node.attr if not each.startswith("_")):
                yield name.encode() + node.attr[name].SerializeToString(deterministic=True)


def _data_inputs(node: Any) -> list[str]:
    return [each for each in node.input if not each.startswith("^")]


def _node_name(name: str) -> str:
    return name.partition(":")[0]


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"
