"""Ways to run many steps in one call. Each takes up to `limit` batches from a cursor."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_perfkit.data.reading import batch_size_of, shapes_of
from keras_perfkit.engine.keras_function import KerasFunction
from keras_perfkit.fusion.cursors import Cursor, FetchCursor, Rows, Stack, StackCursor
from keras_perfkit.fusion.front import Front
from keras_perfkit.fusion.step import StepTracer, Trace, Unsuitable
from keras_perfkit.internals.tf_functions import quick_caller

MOST_BATCH_SHAPES = 8
_BYTES_PREDICTED_IN_A_CALL = 16 * 2**20

# What XLA compiles as one computation. "rest" is a step without its `Front`.
XlaScope = Literal["loop", "step", "rest"] | None


class Progress(NamedTuple):
    """`outputs` are the last step's logs, or the predictions of all the steps.

    With `was_refused`, the next batch failed a check and changed nothing, and the logs are void.
    """

    outputs: Any
    steps: int
    samples: int
    was_compiled: bool = False
    was_refused: bool = False


class Loop(Protocol):
    def run(self, cursor: Any, limit: int, stops_at_nan: bool) -> Progress: ...


class TooManyShapes(Unsuitable):
    pass


class _PerShape:
    """The functions of one loop, compiled as their shapes turn up."""

    def __init__(self) -> None:
        self._functions: dict[Any, Any] = {}

    def get(self, shapes: Any, make: Callable[[], Any]) -> tuple[Any, bool]:
        is_new = shapes not in self._functions
        if is_new:
            if len(self._functions) == MOST_BATCH_SHAPES:
                raise TooManyShapes(
                    f"the batches come in more than {MOST_BATCH_SHAPES} shapes, and each has to be "
                    "compiled for"
                )
            self._functions[shapes] = make()
        return self._functions[shapes], is_new


class _Tally:
    """Counts the steps of a graph loop where the count outlives an error."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def count(self, after: Any) -> Any:
        with tf.control_dependencies([after]):
            return self._steps.assign_add(1, read_value=False)

    def clear(self) -> None:
        self._steps.assign(0, read_value=False)

    @contextmanager
    def advancing_on_error(self, cursor: Cursor) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError:
            if steps := int(self._steps):
                cursor.advance(steps)
                self.clear()
            raise


class PythonLoop:
    """Keras's own function, one step a call."""

    def __init__(self, function: KerasFunction) -> None:
        self._function = function

    def run(self, cursor: Cursor, limit: int, stops_at_nan: bool) -> Progress:
        batch = cursor.batch()
        outputs = self._function.run_one(batch, cursor.spec)
        cursor.advance(1)
        return Progress(outputs, 1, int(batch_size_of(batch)))


class DirectLoop:
    """Calls a trace of the step from Python. That spares a short run the optimizing of a loop.

    With `per_shape`, it has a trace for each shape. Without, one takes any batch.
    """

    xla_scope = None

    def __init__(self, step: StepTracer, per_shape: bool) -> None:
        self._step, self._per_shape = step, per_shape
        self._traces = _PerShape()

    def run(self, cursor: Cursor, limit: int, stops_at_nan: bool) -> Progress:
        batch, spec, step = cursor.batch(), cursor.spec, self._step
        shapes = shapes_of(batch) if self._per_shape else None
        trace, is_new = self._traces.get(
            shapes, lambda: step.trace(batch, spec) if self._per_shape else step.trace_for(spec)
        )
        steps = samples = 0
        while True:
            outputs, _ = trace(batch)
            cursor.advance(1)
            steps, samples = steps + 1, samples + int(batch_size_of(batch))
            if steps == limit or (stops_at_nan and has_bad_loss(outputs)) or not cursor.has_batch():
                break
            batch = cursor.batch()
            if self._per_shape and shapes_of(batch) != shapes:
                break
        return Progress(trace.logs_from(outputs), steps, samples, is_new)


def has_bad_loss(logs: Any) -> bool:
    return logs.get("loss") is not None and not np.isfinite(logs["loss"]).all()


class StackLoop:
    """A loop over batches of one shape in a stack.

    With `front_goes_first`, the steps' `Front` takes all their rows before XLA's loop begins.
    """

    def __init__(
        self,
        step: StepTracer,
        xla_scope: XlaScope,
        collects_outputs: bool,
        front_goes_first: bool = False,
    ) -> None:
        self.xla_scope = xla_scope
        self._front_goes_first = front_goes_first
        self._step = step
        self._collects_outputs = collects_outputs
        self._functions = _PerShape()
        self._tally = _Tally()

    def run(self, cursor: StackCursor, limit: int, stops_at_nan: bool) -> Progress:
        start, stack = cursor.start, cursor.stack

        def make() -> tuple[Any, Trace, int, int]:
            batch = cursor.batch()
            trace = self._step.trace(batch, cursor.spec)
            most = _steps_that_fit(trace, stack.length) if self._collects_outputs else stack.length
            step, rows, spec = trace.compiled_for(self.xla_scope), cursor.rows, cursor.spec
            if self._front_goes_first:
                step, spec = trace.front.run_rest, trace.front.handed_on
                rows = tuple(each.shape[0] for each in spec)
            loop = functools.partial(
                self._loop, trace, step, rows, spec, stack.length, most, stops_at_nan
            )
            function = tf.function(loop, jit_compile=self.xla_scope == "loop", autograph=False)
            if self._front_goes_first:
                function = _after_the_front(function, trace.front, stack.length)
            concrete = function.get_concrete_function(stack.tensors, _bounds(0, 0))
            return quick_caller(concrete), trace, int(batch_size_of(batch)), most

        key = (cursor.rows, stack.length, stops_at_nan, *(tuple(t.shape) for t in stack.tensors))
        (function, trace, size, most), is_new = self._functions.get(key, make)

        def run_until(stop: int) -> tuple[Any, int, int]:
            output = function([*stack.tensors, _bounds(start, stop)])
            if self._collects_outputs:
                return output[0], *output[1].numpy().tolist()
            logs, (end, passed) = trace.unpack(output)
            return logs, end, passed

        with self._tally.advancing_on_error(cursor):
            outputs, end, passed = run_until(start + min(limit, cursor.count, most))
        if not passed and self.xla_scope == "loop" and end > start:
            outputs, end, _ = run_until(end)  # The good steps were undone with the bad one.
        if self._collects_outputs:
            outputs = tf.nest.map_structure(lambda each: _joined(each, end - start), outputs)
        cursor.advance(end - start)
        return Progress(outputs, end - start, (end - start) * size, is_new, not passed)

    def _loop(
        self,
        trace: Trace,
        step: Callable[[Any], tuple[Any, Any]],
        rows: Rows,
        spec: Any,
        length: int,
        most_steps: int,
        stops_at_nan: bool,
        tensors: list[Any],
        bounds: Any,
    ) -> Any:
        stack, is_one_computation = Stack(tensors, [], length), self.xla_scope == "loop"
        start, stop = tf.unstack(bounds)

        def goes_on(index: Any, passed: Any, kept: Any) -> Any:
            return (index < stop) & _may_go_on(trace, passed, kept if stops_at_nan else {})

        def advance(index: Any, passed: Any, kept: Any) -> tuple[Any, Any, Any]:
            outputs, passed = step(stack.batch_at(index, rows, spec))
            if self._collects_outputs:
                place = index - start
                outputs = tf.nest.map_structure(lambda a, new: a.write(place, new), kept, outputs)
            if not is_one_computation:
                self._tally.count(after=passed)
            return index + 1, passed, outputs

        def array_for(output: Any) -> Any:
            return tf.TensorArray(output.dtype, most_steps, element_shape=output.shape)

        def run() -> tuple[Any, Any]:
            make_first = array_for if self._collects_outputs else _zeros_like
            first = (start, True, tf.nest.map_structure(make_first, trace.outputs))
            end, passed, kept = tf.while_loop(goes_on, advance, first, parallel_iterations=1)
            return (end, kept), passed

        (end, kept), passed = trace.undoing_if_refused(run) if is_one_computation else run()
        if not is_one_computation:
            self._tally.clear()
        passed = tf.cast(passed, tf.int32)
        counts = [end - 1 + passed, passed]
        if self._collects_outputs:
            return tf.nest.map_structure(tf.TensorArray.stack, kept), tf.stack(counts)
        return trace.finish(kept, counts)


def _after_the_front(loop: Any, front: Front, length: int) -> Any:
    if not front.takes_stacks:
        raise Unsuitable("the ops that XLA lacks cannot take the rows of many batches at once")

    def run(tensors: list[Any], bounds: Any) -> Any:
        return loop(front.run_on_a_stack(tensors, length, *tf.unstack(bounds)), bounds)

    return tf.function(run, autograph=False)


@functools.lru_cache(maxsize=1024)
def _bounds(start: int, stop: int) -> Any:
    return tf.constant([start, stop])


def _steps_that_fit(trace: Trace, length: int) -> int:
    """Each call takes room for that many predictions, which can be far larger than their input."""
    outputs = tf.nest.flatten(trace.outputs)
    if not all(isinstance(each, tf.Tensor) and each.shape.is_fully_defined() for each in outputs):
        raise Unsuitable("the shape of an output depends on the data")
    size = sum(each.shape.num_elements() * each.dtype.size for each in outputs)
    return int(max(min(length, _BYTES_PREDICTED_IN_A_CALL // max(size, 1)), 1))


def _joined(stack: Any, steps: int) -> Any:
    if steps < len(stack):
        # A slice would hold on to the whole, for as long as `predict` runs.
        stack = tf.gather(stack, np.arange(steps))
    return tf.reshape(stack, [stack.shape[0] * stack.shape[1], *stack.shape[2:]])


class FetchLoop:
    """A graph loop that fetches and runs in turn, and never reads past its last step.

    With `per_shape`, it stops at a batch of another shape, so that each is compiled for once.
    Without, it takes any batch that Keras takes.
    """

    def __init__(self, step: StepTracer, xla_scope: XlaScope, per_shape: bool) -> None:
        self.xla_scope = xla_scope
        self._step = step
        self._per_shape = per_shape
        self._functions = _PerShape()
        self._tally = _Tally()

    def run(self, cursor: FetchCursor, limit: int, stops_at_nan: bool) -> Progress:
        shapes = batch = None
        if self._per_shape:
            batch = cursor.batch()
            shapes = tuple(tuple(tensor.shape) for tensor in _tensors_in(batch))

        def make() -> tuple[Any, Trace]:
            step, spec = self._step, cursor.spec
            trace = step.trace(batch, spec) if self._per_shape else step.trace_for(spec)
            loop = functools.partial(self._loop, trace, shapes, stops_at_nan)
            return tf.function(loop, autograph=False), trace

        (function, trace), is_new = self._functions.get((shapes, stops_at_nan), make)
        with self._tally.advancing_on_error(cursor):
            output, samples, head = function(cursor.iterator, cursor.head, tf.constant(limit))
        logs, (steps, passed, holds_next) = trace.unpack(output)
        cursor.advance(steps)
        cursor.head = head if holds_next else None
        return Progress(logs, steps, int(samples), is_new, not passed)

    def _loop(
        self, trace: Trace, shapes: Any, stops_at_nan: bool, iterator: Any, head: Any, limit: Any
    ) -> tuple[Any, Any, Any]:
        step = trace.compiled_for(self.xla_scope)

        def value_of(head: Any) -> Any:
            batch = head.get_value()
            for tensor, shape in zip(_tensors_in(batch), shapes or (), strict=False):
                tensor.set_shape(shape)
            return batch

        def has_same_shapes(head: Any) -> Any:
            sizes = tf.concat(list(map(tf.shape, _tensors_in(head.get_value()))), axis=0)
            return tf.reduce_all(sizes == tf.constant(sum(shapes, ()), tf.int32))

        def can_run(is_fetched: Any, head: Any, *others: Any) -> Any:
            has_batch = is_fetched & head.has_value()
            if shapes is None:
                return has_batch
            return tf.cond(has_batch, lambda: has_same_shapes(head), lambda: False)

        def advance(_: Any, head: Any, steps: Any, samples: Any, *others: Any) -> tuple[Any, ...]:
            batch = value_of(head)
            logs, passed = step(batch)
            size = tf.cast(batch_size_of(batch), tf.int64)
            # Fetch after the step, as Keras does, so that a trace shows the true input wait.
            with tf.control_dependencies([self._tally.count(after=passed)]):
                steps = steps + tf.cast(passed, tf.int32)
            goes_on = (steps < limit) & _may_go_on(trace, passed, logs if stops_at_nan else {})
            head = tf.cond(goes_on, iterator.get_next_as_optional, lambda: head)
            return goes_on, head, steps, samples + size * tf.cast(passed, tf.int64), passed, logs

        scalar, head_spec = tf.TensorShape([]), tf.type_spec_from_value(head)
        log_shapes = tf.nest.map_structure(lambda output: output.shape, trace.outputs)
        no_logs = tf.nest.map_structure(_zeros_like, trace.outputs)
        is_fetched, head, steps, samples, passed, logs = tf.while_loop(
            can_run,
            advance,
            (True, head, 0, tf.constant(0, tf.int64), True, no_logs),
            shape_invariants=(scalar, head_spec, scalar, scalar, scalar, log_shapes),
            parallel_iterations=1,
        )
        self._tally.clear()
        return trace.finish(logs, [steps, passed, is_fetched | ~passed]), samples, head


def _may_go_on(trace: Trace, passed: Any, logs: Any) -> Any:
    """After a step that passed its checks, and whose loss, if it is in `logs`, is finite."""
    may_go_on = passed if trace.may_be_refused else True
    if isinstance(loss := logs.get("loss"), tf.Tensor) and loss.dtype.is_floating:
        may_go_on &= tf.reduce_all(tf.math.is_finite(loss))
    return may_go_on


def _tensors_in(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, tf.Tensor)]


def _zeros_like(output: Any) -> Any:
    """A loop needs a value for the logs before its first step."""
    shape = [] if output.shape.rank is None else [size or 0 for size in output.shape]
    return tf.zeros(shape, output.dtype)
