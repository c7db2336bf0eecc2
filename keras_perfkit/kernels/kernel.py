"""`Kernel`: a step transform that stands in for functions of Keras or TensorFlow."""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_perfkit.engine.following import current_run, innermost_run
from keras_perfkit.engine.program import StepTransform
from keras_perfkit.engine.session import Session
from keras_perfkit.internals.tf_kernels import gradient_order, is_inside, unrecorded
from keras_perfkit.kernels.workload import Workload
from keras_perfkit.messages.notices import describe, warn

# Whether XLA will compile the whole trace, or may compile none of it. None leaves it open.
_uses_xla: contextvars.ContextVar[bool | None] = contextvars.ContextVar("uses_xla", default=None)
# Taken for a length that a trace does not know.
GUESSED_LENGTH = 64


class InXla(StepTransform):
    """Tells the kernels inside it that XLA will compile the trace."""

    uses_xla = True

    def __call__(self, step: Callable[[Any], Any], batch: Any) -> Any:
        token = _uses_xla.set(self.uses_xla)
        try:
            return step(batch)
        finally:
            _uses_xla.reset(token)


class WithoutXla(InXla):
    """Tells them that the user wants no XLA."""

    uses_xla = False


class Kernel(StepTransform):
    """A stand-in takes the arguments of the function, and gives None to leave the call to that."""

    when_left_out = "A faster kernel is left out"
    changes_only_speed = serves_inference = True

    def stand_in(self) -> None:
        """Calls `replace` for each function."""
        raise NotImplementedError

    def patch(self, session: Session) -> None:
        run = current_run(self.model)
        if run is None or tf.executing_eagerly():
            return
        self._session, self._graph = session, tf.compat.v1.get_default_graph()
        self.workload = run.shared(Workload)
        session.callback(vars(self).pop, "workload")  # It holds the run's data.
        self.stand_in()

    def replace(self, owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
        """Only in the step's own graph, so not in other threads, or functions that keep a trace."""
        self._session.wrap(owner, name, functools.partial(self._call, stand_in))

    def replace_op(self, owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
        """As `replace`, for a generated op. `stand_in` gets all its arguments by name."""
        signature = inspect.signature(getattr(owner, name))

        def by_name(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            del bound.arguments["name"]
            return stand_in(**bound.arguments)

        self.replace(owner, name, by_name)

    def _call(self, stand_in: Callable[..., Any], own: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        if tf.executing_eagerly() or not is_inside(graph, self._graph):
            return own(*args, **kwargs)
        try:
            result = stand_in(*args, **kwargs)
        except Exception as error:
            # If the fault is the user's, this raises it in Keras's words.
            result = own(*args, **kwargs)
            warn(f"{self.when_left_out}, because it failed ({describe(error)}).")
            return result
        if result is None:
            return own(*args, **kwargs)
        self.workload.used.add(type(self))
        return result

    @property
    def is_in_xla(self) -> bool:
        return bool(self.model.jit_compile or _uses_xla.get())

    @property
    def may_compile(self) -> bool:
        """Whether XLA may run a part of the step."""
        return self.is_in_xla or (_uses_xla.get() is None and self.workload.may_compile)

    @property
    def is_asked_for(self) -> bool:
        return type(self) in self.workload.asked_for

    def pays(self, seconds_saved: float, cost: float) -> bool:
        """Whether so much in each step repays `cost` in seconds. Both are rough."""
        return self.is_asked_for or seconds_saved * self.workload.batches > cost

    def size_of(self, shape: Sequence[int | None]) -> int:
        """The likely number of elements, for a shape that begins with the batch."""
        rows, *others = shape
        return (rows or self.workload.rows) * math.prod(n or GUESSED_LENGTH for n in others)


def is_traced_for_xla() -> bool:
    """Our loops trace their step before they hand it to XLA, so its graph does not tell."""
    run = innermost_run()
    return bool(_uses_xla.get() or (run and run.model.jit_compile))


def may_write_gradient(tensors: list[Any]) -> bool:
    """Under several tapes, the forward pass would be computed again for each."""
    return gradient_order(tensors) < 2


def is_float32(*values: Any) -> bool:
    """Whether all are dense tensors of that type, and of a known rank."""
    return all(
        isinstance(each, tf.Tensor) and each.dtype == tf.float32 and each.shape.rank is not None
        for each in values
    )


def with_gradient(
    function: Callable[..., tuple[Any, Callable[..., Any]]],
    *tensors: Any,
    plainly: Callable[..., Any] | None = None,
) -> Any:
    """`function` gives its outputs and their gradient's function, as for `tf.custom_gradient`.

    That serves a tape's only gradient. For any other, TensorFlow differentiates the ops of
    `function`, or if they have no gradient those of `plainly`, which gives the same outputs.
    """
    is_taped = bool(gradient_order(list(tensors)))
    # The gradient of a loop or a branch cannot reach the tensors that `function` keeps.
    is_nested = getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False)
    if is_nested or not (is_taped or plainly):
        return plainly(*tensors) if plainly else function(*tensors)[0]

    def run(*inputs: Any) -> tuple[Any, Callable[..., Any]]:
        with unrecorded():
            outputs, own_gradient = function(*inputs)

        def gradient(*slopes: Any) -> Any:
            dense = list(map(tf.convert_to_tensor, slopes))
            if is_taped and not gradient_order([*inputs, *dense]):
                return own_gradient(*dense)
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                again = tf.nest.flatten(plainly(*inputs) if plainly else function(*inputs)[0])
            return tape.gradient(again, list(inputs), dense, unconnected_gradients="zero")

        return outputs, gradient

    return tf.custom_gradient(run)(*tensors)


def padded_to(tensor: Any, *sizes: Any) -> Any:
    """With zeros, on its first axes. It is not copied if it has these sizes already."""
    shape, rank = tf.shape(tensor), tensor.shape.rank
    ends = [size - shape[axis] for axis, size in enumerate(sizes)]
    return tf.pad(tensor, [[0, end] for end in (*ends, *[0] * (rank - len(ends)))])


def power_of_two_from(size: Any, least: int) -> Any:
    """XLA compiles for each shape, so a size that varies is rounded up to one of a few."""
    powers = tf.constant([least << n for n in range(31 - least.bit_length())])
    return tf.reduce_min(tf.where(powers >= size, powers, tf.maximum(size, powers[-1])))


def multiple_from(size: Any, unit: int) -> Any:
    return tf.maximum((size + unit - 1) // unit, 1) * unit
