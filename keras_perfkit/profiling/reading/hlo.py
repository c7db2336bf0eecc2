"""Names XLA's instructions after the ops of TensorFlow or JAX that they came from."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_perfkit.profiling.reading.dataflow import PRODUCTS, Dataflow
from keras_perfkit.profiling.reading.events import Plane
from keras_perfkit.profiling.reading.schema import HloProto

_CONTROL_FLOW = ("while", "call", "conditional")
_REDUCTIONS = ("reduce", "reduce-window")
# XLA merges equal constants, so the name of one may be that of any of its users.
_FILLS = {"fusion", "parameter", "constant", "broadcast", "iota"}
_WRAPPERS = ("fusion", "async-start", "async-done")
XLA_COLLECTIVE = re.compile(
    r"all-(reduce|gather)|reduce-scatter|(ragged-)?all-to-all|collective-(permute|broadcast)"
)
_JAX_CALLS = re.compile(r"(p?jit\([^/]*\)|while/(body|cond)|closed_call)/")
_JAX_TRANSFORMS = re.compile(r"\w+\(|\)")


class Op(NamedTuple):
    """`name` has the scopes, as in "net/dense/MatMul". It is empty if the trace lacks it.

    `program` is the name of the XLA program that TensorFlow compiled it into. `is_differentiated`
    is whether it ran under `jax.grad`, where a model's own ops have no scope.
    """

    name: str
    type: str
    program: str = ""
    is_differentiated: bool = False


class Programs:
    """The XLA programs of a trace. It lists all that are alive, so each is parsed on demand."""

    def __init__(self, planes: list[Plane]) -> None:
        self._contents: dict[Any, bytes] = {}
        self._programs: dict[Any, _Program] = {}
        self._ops: dict[tuple[Any, str], Op | None] = {}
        for plane in planes:
            for entry in plane.message.event_metadata if plane.name == "/host:metadata" else ():
                stats = plane.names.stats_of(entry.value)
                self._contents[stats.get("program_id", entry.key)] = stats.get("Hlo Proto") or b""

    def op_of(self, program_id: Any, instruction: str) -> Op | None:
        """None for a loop or a call, whose time is that of other instructions."""
        if (key := (program_id, instruction)) not in self._ops:
            if program_id not in self._programs:
                self._programs[program_id] = _Program(self._contents.get(program_id, b""))
            self._ops[key] = self._programs[program_id].op_of(instruction)
        return self._ops[key]


class _Program:
    """Most instructions are parts of fusions, so each is looked at only if it ran."""

    def __init__(self, content: bytes) -> None:
        module = HloProto.FromString(content).hlo_module
        self._name = str(module.name)
        self._bodies = {each.id: each.instructions for each in module.computations}
        self._instructions: dict[str, tuple[Any, int]] = {}
        self._callers: dict[int, tuple[Any, int]] = {}
        arguments = {"XLA_Args", "XLA_Retvals"}
        for body, instructions in self._bodies.items():
            for each in instructions:
                self._instructions[each.name] = each, body
                if each.opcode in _CONTROL_FLOW:
                    self._callers |= dict.fromkeys(each.called_computation_ids, (each, body))
                elif each.opcode == "parameter" and "/" not in each.metadata.op_name:
                    arguments.add(each.metadata.op_name)
        self._name_of = functools.partial(_name_of, arguments)
        self._dataflow = Dataflow(module, self._name_of)

    def op_of(self, name: str) -> Op | None:
        instruction, body = self._instructions.get(name, (None, 0))
        kind = re.sub(r"\.\d+$", "", name) if instruction is None else instruction.opcode
        if kind in _CONTROL_FLOW and not _is_one_kernel(instruction):
            return None
        if instruction is None:
            return Op("", kind)
        parts = list(self._parts(instruction))
        # XLA names a collective that it inserts after the op whose result is exchanged.
        for each in (*(part.opcode for part in parts), name):
            if collective := XLA_COLLECTIVE.match(each):
                return Op("", collective[0])
        origin = self._origin(parts)
        own = "" if _is_fill(parts) else self._name_of(origin)
        served = origin if origin.opcode in PRODUCTS else instruction
        path = self._in_callers(own or self._dataflow.name_for(served), body)
        if not path.startswith("jit("):
            return Op(path, origin.metadata.op_type or origin.opcode, self._name)
        op = _of_jax(path, origin.opcode)
        return op if own else op._replace(type=origin.opcode)

    def _origin(self, parts: list[Any]) -> Any:
        """A fusion goes to its product or reduction, the op that XLA names, or its commonest op."""
        whole = parts[0]
        products = [part for part in parts if part.opcode in PRODUCTS]
        chosen = (
            [part for part in products if self._name_of(part)]
            or products
            or self._largest_reduction(parts)
            or ([whole] if self._name_of(whole) and not _is_fill(parts) else [])
            or [part for part in parts[1:] if self._name_of(part)]
            or [part for part in reversed(parts) if part.opcode != "bitcast"]
        )
        counts = Counter(part.metadata.op_name for part in chosen)
        return max(chosen, key=lambda part: counts[part.metadata.op_name], default=whole)

    def _largest_reduction(self, parts: list[Any]) -> list[Any]:
        """XLA names a fusion after its last op, as when a metric adds up the mean of a loss."""
        reductions = [p for p in parts[1:] if p.opcode in _REDUCTIONS and self._name_of(p)]
        if not reductions:
            return []
        sizes = {part.id: math.prod(part.shape.dimensions) for part in parts[1:]}

        def read_by(part: Any) -> int:
            return max((sizes.get(each, 0) for each in part.operand_ids), default=0)

        largest = max(reductions, key=read_by)
        return [largest] if read_by(largest) > math.prod(parts[0].shape.dimensions) else []

    def _parts(self, instruction: Any) -> Iterator[Any]:
        yield instruction
        if instruction.opcode in _WRAPPERS:
            for called in instruction.called_computation_ids:
                for part in self._bodies.get(called, ()):
                    yield from self._parts(part)

    def _in_callers(self, path: str, body: int) -> str:
        """Inlining a function gives its scope to its loops and branches, but not to their ops."""
        seen = set()
        while body in self._callers and body not in seen and not path.startswith("jit("):
            seen.add(body)
            caller, body = self._callers[body]
            outer = self._name_of(caller) or self._dataflow.name_for(caller)
            if not path.startswith(outer):
                path = f"{outer}/{path}"
        return path


def _name_of(arguments: set[str], instruction: Any) -> str:
    """Empty unless it is an op's. A copy of an argument is named after the argument."""
    name = str(instruction.metadata.op_name)
    return "" if name in arguments or instruction.opcode in ("parameter", "constant") else name


def _is_one_kernel(call: Any) -> bool:
    """On a CPU, a loop over small values is compiled whole, and its ops leave no events."""
    attributes = call.frontend_attributes.map if call is not None else ()
    return any(each.key == "xla_cpu_small_call" for each in attributes)


def _is_fill(parts: list[Any]) -> bool:
    inputs = (part for part in parts if part.opcode == "parameter")
    is_wrapped = len(parts) > 1 and not any(part.shape.dimensions for part in inputs)
    return is_wrapped and all(part.opcode in _FILLS for part in parts)


def _of_jax(path: str, opcode: str) -> Op:
    # JAX writes "jit(train_step)/transpose(jvp(dense))/mul" for "gradient_tape/dense/mul".
    plain = _JAX_TRANSFORMS.sub("", _JAX_CALLS.sub("", path))
    kind = opcode if opcode in PRODUCTS else plain.rpartition("/")[2] or opcode
    name = f"gradient_tape/{plain}" if "transpose(jvp(" in path else plain
    return Op(name, kind, is_differentiated="jvp(" in path)
