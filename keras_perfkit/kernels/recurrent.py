"""LSTM and GRU with all inputs projected in one product, and only the recurrence in a loop."""

import functools
import math
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.internals.keras_models import all_layers, is_stock
from keras_perfkit.kernels.kernel import (
    GUESSED_LENGTH,
    Kernel,
    is_float32,
    may_write_gradient,
    multiple_from,
    padded_to,
    power_of_two_from,
    with_gradient,
)
from keras_perfkit.kernels.recurrent_cells import Cell, Tensors, cell_like
from keras_perfkit.kernels.recurrent_loops import backward_loop, forward_loop, projected
from keras_perfkit.system import cpu

# The least that a time step saves, and what compiling the loop of one direction costs.
_SECONDS_SAVED_IN_A_STEP, _SECONDS_TO_COMPILE = 1e-4, 0.6
BATCHES_FOR_AN_UNKNOWN_LENGTH = _SECONDS_TO_COMPILE / (_SECONDS_SAVED_IN_A_STEP * GUESSED_LENGTH)
_FEWEST_STEPS = 32
_FEWEST_ROWS_IN_A_PART, _MOST_PARTS = 16, 4


class RecurrentKernel(Kernel):
    """`LSTM` and `GRU` call the loop of their base class only where cuDNN cannot run them."""

    def stand_in(self) -> None:
        self.replace(keras.layers.RNN, "inner_loop", self._loop)

    def _loop(
        self, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        own, states = layer.cell, list(map(tf.convert_to_tensor, keras.tree.flatten(initial_state)))
        if not (cell := _cell_of(layer)) or not is_float32(sequences, *states):
            return None
        if sequences.shape.rank != 3 or not (mask is None or _is_a_mask(mask)):
            return None
        saved = _SECONDS_SAVED_IN_A_STEP * self.size_of([1, sequences.shape[1]])
        if not (self.may_compile and self.pays(saved, _SECONDS_TO_COMPILE)):
            return None
        kernel, recurrent_kernel = map(tf.convert_to_tensor, (own.kernel, own.recurrent_kernel))
        if not may_write_gradient([sequences, *states, kernel, recurrent_kernel]):
            return None

        dropouts = _dropout_of(own, training, sequences[:, 0], states[0])
        biases = tf.unstack(tf.reshape(own.bias, [-1, kernel.shape[1]])) if own.use_bias else []
        if mask is not None:
            mask = tf.cast(mask, tf.bool)[..., None]

        def run(sequences: Any, mask: Any, states: Tensors, dropouts: Any) -> Tensors:
            inputs, shape = _in_order(layer, sequences), tf.shape(sequences)
            given = _projected_inputs(inputs, kernel, biases[:1], dropouts[0])
            if mask is not None:
                mask = tf.reshape(_in_order(layer, mask)[: shape[1]], [shape[1], shape[0], 1])
                mask.set_shape([*given.shape[:2], 1])
            loop = _Recurrence(cell, self._sizes(sequences, parts), mask, dropouts[1], layer)
            # Padding would hide a state with too few rows.
            states = [tf.broadcast_to(each, [shape[0], cell.units]) for each in states]
            tensors = (given, recurrent_kernel, *states, *biases[1:])
            outputs, *states = with_gradient(loop, *tensors, plainly=loop.plainly)
            last = _as_shown(layer, states[0], mask, is_last=True)
            outputs = _as_shown(layer, outputs, mask) if layer.return_sequences else last[None]
            return [last, tf.transpose(outputs, [1, 0, 2]), *states]

        parts = self._parts(layer)
        last, outputs, *states = _in_parts(run, parts, sequences, mask, states, dropouts)
        return last, outputs, states

    def _parts(self, layer: Any) -> int:
        """A loop keeps one core busy, so parts of a batch run side by side, as directions do."""
        pairs = (x for x in all_layers(self.model) if isinstance(x, keras.layers.Bidirectional))
        has_a_twin = any(layer in (x.forward_layer, x.backward_layer) for x in pairs)
        cores = cpu.usable_cores() // (1 + has_a_twin)
        most = min(cores, self.workload.rows // _FEWEST_ROWS_IN_A_PART, _MOST_PARTS)
        return 1 if self.is_in_xla else max(most, 1)

    def _sizes(self, sequences: Any, parts: int) -> tuple[Any, Any]:
        """The steps and the rows to compile for."""
        rows, steps = keras.ops.shape(sequences)[:2]
        if self.is_in_xla:
            return steps, rows
        if not isinstance(steps, int):
            steps = power_of_two_from(steps, _FEWEST_STEPS)
        return steps, multiple_from(tf.shape(sequences)[0], math.ceil(self.workload.rows / parts))


class _Recurrence:
    """The part whose gradient is written by hand."""

    def __init__(
        self, cell: Cell, sizes: tuple[Any, Any], mask: Any, dropout: Tensors, layer: Any
    ) -> None:
        self._cell, self._sizes = cell, sizes
        self._gives_sequences = bool(layer.return_sequences)
        self._mask, self._padded_mask = mask, None if mask is None else self._padded(mask)
        self._dropout, self._padded_dropout = dropout, list(map(self._padded, dropout))

    def __call__(self, given: Any, kernel: Any, *others: Any) -> Any:
        first, biases = list(others[: self._cell.states]), others[self._cell.states :]
        length, rows = tf.shape(given)[0], tf.shape(given)[1]
        shared = {"kernel": kernel, "mask": self._padded_mask, "dropout": self._padded_dropout}

        def cut(padded: Any) -> Any:
            part = padded[:length, :rows] if padded.shape.rank == 3 else padded[:rows]
            part.set_shape([*given.shape[3 - padded.shape.rank : 2], padded.shape[-1]])
            return part

        states, outputs, kept = forward_loop(self._cell)(
            length,
            self._padded(given),
            list(map(self._padded, first)),
            bias=biases[0] if biases else None,
            **shared,
        )
        outputs = cut(outputs)

        def gradient(by_outputs: Any, *by_states: Any) -> Tensors:
            by_first, by_sums = backward_loop(self._cell)(
                length,
                kept,
                list(map(self._padded, by_states)),
                self._padded(by_outputs) if self._gives_sequences else None,
                **shared,
            )
            by_sums = list(map(cut, by_sums))
            by_kernel = self._by_kernel(tf.concat([first[0][None], outputs[:-1]], 0), by_sums[0])
            by_biases = [tf.raw_ops.BiasAddGrad(out_backprop=by_sums[0]) for _ in biases]
            return [by_sums[-1], by_kernel, *map(cut, by_first), *by_biases]

        # A gradient of zeros for outputs that nobody reads would cost a pass over them.
        return [outputs if self._gives_sequences else tf.zeros([]), *map(cut, states)], gradient

    def plainly(self, given: Any, kernel: Any, *others: Any) -> Tensors:
        """On TensorFlow's own ops, which it can differentiate any number of times."""
        first, biases = list(others[: self._cell.states]), others[self._cell.states :]

        def step(states: Tensors, now: Tensors) -> Tensors:
            recurrent = sum(biases, projected(states[0], kernel, self._dropout))
            new, _ = self._cell.forward(now[0], recurrent, states, is_compiled=False)
            return [tf.where(now[1], *pair) for pair in zip(new, states, strict=True)]

        mask = tf.ones_like(given[..., :1], tf.bool) if self._mask is None else self._mask
        history = tf.scan(step, [given, mask], first)
        return [history[0] if self._gives_sequences else tf.zeros([]), *(x[-1] for x in history)]

    def _by_kernel(self, read: Any, slopes: Any) -> Any:
        product = functools.partial(tf.matmul, transpose_a=True)
        if not self._dropout:
            return product(_as_rows(read), _as_rows(slopes))
        parts = zip(self._dropout, tf.split(_as_rows(slopes), self._cell.gates, 1), strict=True)
        return tf.concat([product(_as_rows(read * factor), part) for factor, part in parts], axis=1)

    def _padded(self, tensor: Any) -> Any:
        """Its static shape is left open, so that all traces call the same function."""
        padded = padded_to(tensor, *self._sizes[3 - tensor.shape.rank :])
        shape = [*[None] * (tensor.shape.rank - 1), tensor.shape[-1]]
        return tf.raw_ops.PlaceholderWithDefault(input=padded, shape=shape)


def _in_parts(function: Any, parts: int, *arguments: Any) -> Tensors:
    """Calls it on parts of the rows of each tensor, and joins the results."""
    if parts == 1:
        return list(function(*arguments))
    rows, leaves = tf.shape(arguments[0])[0], tf.nest.flatten(arguments)
    sizes = (rows + tf.range(parts)) // parts
    split = [
        [None] * parts if each is None else tf.split(each, sizes, num=parts) for each in leaves
    ]
    results = [function(*tf.nest.pack_sequence_as(arguments, x)) for x in zip(*split, strict=True)]
    joined = [tf.concat(each, axis=0) for each in zip(*results, strict=True)]
    for each in joined:
        each.set_shape([arguments[0].shape[0], *each.shape[1:]])
    return joined


def _cell_of(layer: Any) -> Cell | None:
    cell = layer.cell
    is_plain = cell.built and is_stock(cell.call) and "call" not in vars(cell)
    if layer.unroll or not is_plain or cell.activity_regularizer:
        return None
    return cell_like(cell) if cell.dtype_policy.name == "float32" else None


def _is_a_mask(mask: Any) -> bool:
    return isinstance(mask, tf.Tensor) and mask.shape.rank == 2


def _in_order(layer: Any, sequences: Any) -> Any:
    by_time = tf.transpose(sequences, [1, 0, 2])
    return tf.reverse(by_time, [0]) if layer.go_backwards else by_time


def _dropout_of(cell: Any, training: Any, inputs: Any, state: Any) -> tuple[Any, Tensors]:
    """The layer has drawn both by now. The first is one tensor, or like the second one a gate."""
    drops_inputs = training and 0 < cell.dropout < 1
    drops_state = training and 0 < cell.recurrent_dropout < 1 and cell.implementation == 1
    return (
        cell.get_dropout_mask(inputs) if drops_inputs else [],
        list(cell.get_recurrent_dropout_mask(state)) if drops_state else [],
    )


def _projected_inputs(inputs: Any, kernel: Any, biases: Tensors, dropout: Any) -> Any:
    if isinstance(dropout, tf.Tensor):
        inputs, dropout = inputs * dropout, []
    factors = [_as_rows(tf.broadcast_to(each, tf.shape(inputs))) for each in dropout]
    rows = functools.reduce(tf.nn.bias_add, biases, projected(_as_rows(inputs), kernel, factors))
    given = tf.reshape(rows, [tf.shape(inputs)[0], tf.shape(inputs)[1], kernel.shape[1]])
    given.set_shape([*inputs.shape[:2], None])
    return given


def _as_shown(layer: Any, outputs: Any, mask: Any, is_last: bool = False) -> Any:
    """A masked step repeats the output before it, which at first is 0, and not the first state."""
    if mask is None:
        return outputs
    if not layer.zero_output_for_mask:
        mask = tf.cumsum(tf.cast(mask, tf.int32)) > 0
    return tf.where(mask[-1] if is_last else mask, outputs, 0.0)


def _as_rows(sequence: Any) -> Any:
    return tf.reshape(sequence, [-1, sequence.shape[-1]])
