"""One time step of an LSTM or a GRU, and its gradient. Their matrix products are made elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import tensorflow as tf
from keras import activations

from keras_perfkit.internals.tf_kernels import xla_op

Tensors = list[Any]

# Each activation's slope, from its output.
SLOPES: dict[Any, Callable[[Any], Any]] = {
    activations.sigmoid: lambda y: y * (1 - y),
    activations.tanh: lambda y: 1 - y * y,
    activations.relu: lambda y: tf.cast(y > 0, y.dtype),
    activations.linear: tf.ones_like,
}


def _computed_once(*tensors: Any) -> Tensors:
    """XLA would merge them into each op that reads them, in loops too long to be vectorized."""
    return list(xla_op("optimization_barrier")(*tensors))


@dataclass(frozen=True)
class Cell:
    """Its first state is its output.

    Attributes:
        kept_widths: Of what `forward` keeps for `backward`, in units.
        slope_widths: Of what `backward` gives for the whole sequence.
    """

    units: int
    activate: Callable[[Any], Any]
    gate: Callable[[Any], Any]

    gates: ClassVar[int]
    states: ClassVar[int]
    kept_widths: ClassVar[tuple[int, ...]]
    slope_widths: ClassVar[tuple[int, ...]]

    def forward(
        self, given: Any, recurrent: Any, states: Tensors, is_compiled: bool = True
    ) -> tuple[Tensors, Tensors]:
        """The next states and what to keep, from the projections of the input and of the output."""
        raise NotImplementedError

    def backward(self, kept: Tensors, slopes: Tensors) -> tuple[Tensors, Tensors]:
        """The gradients of the last states but for the product, and those of the projections.

        The first of the latter is by `recurrent`, and the last by `given`.
        """
        raise NotImplementedError


class Lstm(Cell):
    gates, states, kept_widths, slope_widths = 4, 2, (4, 1, 1), (4,)

    def forward(
        self, given: Any, recurrent: Any, states: Tensors, is_compiled: bool = True
    ) -> tuple[Tensors, Tensors]:
        opened = self._opened(given + recurrent)
        opened = _computed_once(opened)[0] if is_compiled else opened
        let_in, keep, candidate, let_out = tf.split(opened, 4, axis=1)
        carry = keep * states[1] + let_in * candidate
        squashed = self.activate(carry)
        return [let_out * squashed, carry], [opened, states[1], squashed]

    def _opened(self, sums: Any) -> Any:
        if (self.activate, self.gate) == (activations.tanh, activations.sigmoid):
            # One pass for all four, since sigmoid(x) = (1 + tanh(x / 2)) / 2.
            scale = tf.repeat([0.5, 0.5, 1.0, 0.5], self.units)
            return tf.tanh(sums * scale) * scale + (1 - scale)
        functions = (self.gate, self.gate, self.activate, self.gate)
        parts = zip(functions, tf.split(sums, 4, axis=1), strict=True)
        return tf.concat([function(part) for function, part in parts], axis=1)

    def backward(self, kept: Tensors, slopes: Tensors) -> tuple[Tensors, Tensors]:
        opened, last_carry, squashed = _computed_once(*kept)
        let_in, keep, candidate, let_out = tf.split(opened, 4, axis=1)
        of_gate, of_activation = SLOPES[self.gate], SLOPES[self.activate]
        by_carry = slopes[1] + slopes[0] * let_out * of_activation(squashed)
        by_sums = [
            by_carry * candidate * of_gate(let_in),
            by_carry * last_carry * of_gate(keep),
            by_carry * let_in * of_activation(candidate),
            slopes[0] * squashed * of_gate(let_out),
        ]
        return [0.0, by_carry * keep], [tf.concat(by_sums, axis=1)]


class Gru(Cell):
    """With `reset_after`."""

    gates, states, kept_widths, slope_widths = 3, 1, (1, 1, 1, 1, 1), (3, 3)

    def forward(
        self, given: Any, recurrent: Any, states: Tensors, is_compiled: bool = True
    ) -> tuple[Tensors, Tensors]:
        given, recurrent = tf.split(given, 3, axis=1), tf.split(recurrent, 3, axis=1)
        keep, reset = self.gate(given[0] + recurrent[0]), self.gate(given[1] + recurrent[1])
        candidate = self.activate(given[2] + reset * recurrent[2])
        output = keep * states[0] + (1 - keep) * candidate
        return [output], [states[0], keep, reset, candidate, recurrent[2]]

    def backward(self, kept: Tensors, slopes: Tensors) -> tuple[Tensors, Tensors]:
        (last, keep, reset, candidate, recurrent), (by_output,) = kept, slopes
        by_candidate = by_output * (1 - keep) * SLOPES[self.activate](candidate)
        by_gates = [
            by_output * (last - candidate) * SLOPES[self.gate](keep),
            by_candidate * recurrent * SLOPES[self.gate](reset),
        ]
        by_sums = (tf.concat([*by_gates, each], 1) for each in (by_candidate * reset, by_candidate))
        return [by_output * keep], _computed_once(*by_sums)


def cell_like(cell: keras.Layer) -> Cell | None:
    """None for a cell that computes anything else."""
    is_gru = type(cell) is keras.layers.GRUCell and cell.reset_after
    if not (is_gru or type(cell) is keras.layers.LSTMCell):
        return None
    functions = (cell.activation, cell.recurrent_activation)
    if not all(any(each is known for known in SLOPES) for each in functions):
        return None
    return (Gru if is_gru else Lstm)(cell.units, *functions)
