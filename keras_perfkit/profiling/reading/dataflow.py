"""Finds names for the instructions that XLA's passes made, from the values that they pass on."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

PRODUCTS = ("dot", "convolution")
_INPUTS = ("parameter", "get-tuple-element")
# These hand a value on, in another layout or precision at most.
_MOVES = {
    *("fusion", "parameter", "copy", "bitcast", "reshape", "transpose", "convert", "reverse"),
    *("broadcast", "pad", "slice"),
}
_GRADIENT_MARKS = ("transpose(jvp(", "gradient_tape/", "gradients/")
_PRODUCT_OP = re.compile(
    r"/(conv_general_dilated|dot_general|convolution|Conv\dD\w*|MatMul)(_\d+)?$"
)


class Node:
    """An instruction. `name` is that of the op that it came from, or empty."""

    __slots__ = ("instruction", "name", "opcode", "operands", "users")

    def __init__(self, instruction: Any, name: str) -> None:
        self.instruction, self.name = instruction, name
        self.opcode: str = instruction.opcode
        # Places in `Dataflow`, since a cycle would keep the program until a full collection.
        self.operands: list[int] = []
        self.users: list[int] = []

    @property
    def is_gradient(self) -> bool:
        return any(mark in self.name for mark in _GRADIENT_MARKS)


class Dataflow:
    """The instructions of a program, with each fusion opened, as it may span several layers."""

    def __init__(self, module: Any, name_of: Callable[[Any], str]) -> None:
        self._module, self._name_of = module, name_of
        self._places: dict[str, int] = {}
        self._names_of_products: dict[Node, str] = {}

    def name_for(self, instruction: Any) -> str:
        """Of the op that it works for: the one that reads its result, or else that feeds it."""
        node = self._nodes[self._places[instruction.name]]
        if node.opcode == "fusion" and node.operands:
            node = self._nodes[node.operands[0]]
        if node.opcode in PRODUCTS:
            return self._known(node)
        if node.opcode in _MOVES:
            # The layout of a product's result is restored before the next op reads it.
            for source in self._walk(node, self._operands, _is_nameless_move):
                if source.opcode in PRODUCTS:
                    return self._known(source)
        if user := self._nearest(node, self._users):
            return self._known(self._reader_of_whole_table(user) or user)
        operand = self._nearest(node, self._operands)
        return self._known(operand) if operand else ""

    @cached_property
    def _nodes(self) -> list[Node]:
        nodes: list[Node] = []
        roots: dict[int, int] = {}
        parameters: dict[int, dict[int, int]] = defaultdict(dict)
        for body in self._module.computations:  # A body comes before its callers.
            places = {each.id: len(nodes) + n for n, each in enumerate(body.instructions)}
            roots[body.id] = places.get(body.root_id, -1)
            for each in body.instructions:
                self._places[each.name] = len(nodes)
                node = Node(each, "" if each.opcode == "fusion" else self._name_of(each))
                node.operands = [places[key] for key in each.operand_ids if key in places]
                if node.opcode == "parameter":
                    parameters[body.id][each.parameter_number] = len(nodes)
                for called in each.called_computation_ids if node.opcode == "fusion" else ():
                    for number, place in parameters[called].items():
                        nodes[place].operands = node.operands[number : number + 1]
                    node.operands = [roots[called]] if roots.get(called, -1) >= 0 else []
                nodes.append(node)
        for place, node in enumerate(nodes):
            for operand in node.operands:
                nodes[operand].users.append(place)
        return nodes

    def _operands(self, node: Node) -> list[Node]:
        return [self._nodes[each] for each in node.operands]

    def _users(self, node: Node) -> list[Node]:
        return [self._nodes[each] for each in node.users]

    def _walk(
        self,
        start: Node,
        step: Callable[[Node], list[Node]],
        goes_through: Callable[[Node], bool],
    ) -> Iterator[Node]:
        """The nodes that can be reached from `start`, nearest first."""
        queue = deque([start])
        seen = set(queue)
        while queue:
            for node in step(queue.popleft()):
                if node not in seen:
                    seen.add(node)
                    yield node
                    if goes_through(node):
                        queue.append(node)

    def _nearest(self, node: Node, step: Callable[[Node], list[Node]]) -> Node | None:
        reached = self._walk(node, step, lambda each: not _is_known(each))
        return next(filter(_is_known, reached), None)

    def _known(self, node: Node) -> str:
        if not node.name and node not in self._names_of_products:
            self._names_of_products[node] = self._of_product(node)
        return node.name or self._names_of_products[node]

    def _reader_of_whole_table(self, scatter: Node) -> Node | None:
        """JAX spreads the gradient of a few rows over a table of zeros, for the optimizer.

        TensorFlow's optimizers do that themselves, so it is their time on both.
        """
        if scatter.opcode != "scatter" or not scatter.is_gradient:
            return None

        def passes_on(node: Node) -> bool:
            return not _is_known(node) or node.opcode in _MOVES or node.name.endswith("/add_any")

        readers = (n for n in self._walk(scatter, self._users, passes_on) if not passes_on(n))
        reader = next(readers, None)
        return reader if reader and reader.name and not reader.is_gradient else None

    def _of_product(self, product: Node) -> str:
        """Its neighbours are often other layers, so it goes by its layer's other two products.

        The forward one and the two gradients each read two of the same three values.
        """
        # XLA may have left its name on the op that restores the layout of its result.
        for each in filter(_is_move, self._walk(product, self._users, _is_nameless_move)):
            if _PRODUCT_OP.search(each.name) and each.name not in self._names_in_use:
                return each.name
        gradient = self._gradient_before(product)
        sources = self._sources(product)
        others = [n for key in sources for n in self._products_by_source[key] if n is not product]
        alike = [each for each in others if self._sizes(each) == self._sizes(product)]
        # Layers may share an input, but seldom a weight or a gradient.
        alike.sort(key=lambda each: not each.is_gradient)
        if gradient is None:
            name = next((each.name for each in alike if each.is_gradient), "")
            return _as_forward(name) if name else self._name_after(product)
        for each in (*alike, *others):
            is_nameless_gradient = not each.name and self._gradient_before(each)
            if not is_nameless_gradient and (name := self._known(each)):
                return _as_gradient(name)
        return gradient.name

    def _gradient_before(self, product: Node) -> Node | None:
        reached = self._walk(product, self._operands, lambda each: not each.name)
        return next((each for each in reached if each.is_gradient), None)

    def _name_after(self, product: Node) -> str:
        reached = self._walk(product, self._users, lambda each: not each.name)
        return next((each.name for each in reached if each.name), "")

    @cached_property
    def _names_in_use(self) -> set[str]:
        return {node.name for node in self._nodes if node.opcode in PRODUCTS}

    @cached_property
    def _products_by_source(self) -> dict[str, list[Node]]:
        products = defaultdict(list)
        for node in self._nodes:
            for key in self._sources(node) if node.opcode in PRODUCTS else ():
                products[key].append(node)
        return products

    def _sources(self, product: Node) -> list[str]:
        """What made its operands, by name, since each fusion may compute a value anew."""
        return [
            each.instruction.name if each.opcode in _INPUTS or not each.name else each.name
            for each in self._walk(product, self._operands, _is_move)
            if not _is_move(each) and each.instruction.shape.dimensions
        ]

    def _sizes(self, product: Node) -> list[int]:
        values = (product, *self._operands(product))
        return sorted(math.prod(each.instruction.shape.dimensions) for each in values)


def _as_gradient(name: str) -> str:
    if any(mark in name for mark in _GRADIENT_MARKS):
        return name
    if name.startswith("jit("):
        return name.replace("jvp(", "transpose(jvp(", 1)
    return f"gradient_tape/{name}"


def _as_forward(name: str) -> str:
    return name.replace("transpose(jvp(", "jvp(").replace("gradient_tape/", "")


def _is_move(node: Node) -> bool:
    return node.opcode in _MOVES and bool(node.operands)


def _is_nameless_move(node: Node) -> bool:
    return _is_move(node) and not node.name


def _is_known(node: Node) -> bool:
    return bool(node.name) or node.opcode in PRODUCTS
