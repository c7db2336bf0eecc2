"""A program's step, traced for use inside a loop."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.data.reading import without_optionals
from keras_perfkit.engine.keras_function import SEEDED_STREAM, KerasFunction
from keras_perfkit.engine.program import Program, StepTransform, TransformedStep
from keras_perfkit.engine.session import Session
from keras_perfkit.engine.trace_history import spec_of
from keras_perfkit.fusion.front import Front
from keras_perfkit.internals.keras_models import output_loss_trackers
from keras_perfkit.internals.traced_functions import draws_from_a_seeded_stream, op_types
from keras_perfkit.transforms.deferred_results import DeferredResults
from keras_perfkit.transforms.range_checks import Checks, UncheckableError, undoing_if_refused

Kinds = tuple[type[StepTransform], ...]


class Unsuitable(Exception):
    """Why a loop cannot take a batch. It is raised before any step runs, so that another can."""


class KerasOnly(Unsuitable):
    """Only the function that Keras made for the model gives its result."""


class StepTracer:
    """Traces a program's step inside further transforms, once for each spec of its batches.

    Args:
        reference: Keras's function, whose logs the step must give.
        may_draw_anew: Whether the user has accepted other numbers from `tf.random`.
    """

    def __init__(
        self, program: Program, reference: KerasFunction, kinds: Kinds, may_draw_anew: bool = False
    ) -> None:
        self._program, self._reference, self._kinds = program, reference, kinds
        self._may_draw_anew = may_draw_anew
        self._traces: dict[tuple[str, Kinds], Trace] = {}

    @property
    def ops(self) -> set[str]:
        """Of its first trace. Empty until there is one."""
        return next((trace.ops for trace in self._traces.values()), set())

    def trace(self, batch: Any, element_spec: Any) -> "Trace":
        """For the shapes of `batch`."""
        is_open = not self._reference.knows_batch_size(batch, element_spec)
        with self._reference.as_traced_for(batch, element_spec):
            if not (is_open and self._logs_each_loss()):
                trace = self.trace_for(batch)
            # Not `else`: the first trace builds the loss.
            if is_open and self._logs_each_loss():
                trace = self.trace_for(batch, _UnweightedLosses)
        return trace

    def trace_for(self, spec: Any, *kinds: type[StepTransform]) -> "Trace":
        spec = spec_of(spec)
        if (key := (repr(spec), kinds)) not in self._traces:
            trace = Trace(self._program, (*kinds, *self._kinds), spec)
            if not self._may_draw_anew and draws_from_a_seeded_stream(trace.function):
                raise KerasOnly(SEEDED_STREAM)
            self._traces[key] = trace
        if error := self._traces[key].checks.error:
            raise Unsuitable(str(error)) if isinstance(error, UncheckableError) else error
        return self._traces[key]

    def _logs_each_loss(self) -> bool:
        return self._program.mode != "predict" and bool(output_loss_trackers(self._program.model))


class _UnweightedLosses(StepTransform):
    """Keras weights each output's loss by the batch size if its trace knows that, or else by 1."""

    def patch(self, session: Session) -> None:
        for tracker in output_loss_trackers(self.model):
            session.wrap(tracker, "update_state", lambda own, value, sample_weight=None: own(value))


class Trace:
    """One trace of a step. A loop round it gives its logs through `finish`.

    Attributes:
        outputs: Symbolic, for their shapes and dtypes.
        may_be_refused: Whether a step can say that TensorFlow's kernels would have raised.
    """

    def __init__(self, program: Program, kinds: Kinds, spec: Any) -> None:
        model: keras.Model = program.model
        self._results, others = DeferredResults(model), [kind(model) for kind in kinds]
        self.checks = next((each for each in others if isinstance(each, Checks)), Checks(model))
        step = TransformedStep(program.step, [self._results, *others])

        @tf.autograph.experimental.do_not_convert
        def run(batch: Any) -> tuple[Any, Any]:
            # As in Keras's own function.
            outputs = model.distribute_strategy.run(step, args=(batch,))
            return outputs, tf.constant(True) if self.checks.passed is None else self.checks.passed

        self.function = tf.function(run).get_concrete_function(spec)
        self.outputs = self.function.structured_outputs[0]
        self.may_be_refused = self.checks.passed is not None
        self._numbers: list[str] = []

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        """The step's outputs, and whether it passed its checks."""
        outputs, passed = self.function(without_optionals(batch))
        return outputs, passed

    @functools.cached_property
    def ops(self) -> set[str]:
        return op_types(self.function)

    @functools.cached_property
    def compiled_alone(self) -> Callable[[Any], tuple[Any, Any]]:
        """For a loop that stays outside XLA."""
        run = tf.function(
            lambda batch: self.undoing_if_refused(lambda: self(batch)),
            jit_compile=True,
            autograph=False,
        )
        return lambda batch: run(without_optionals(batch))

    @functools.cached_property
    def front(self) -> Front:
        return Front(self.function)

    @functools.cached_property
    def compiled_after_its_front(self) -> Callable[[Any], tuple[Any, Any]]:
        """Likewise, for a step that begins with ops that XLA lacks."""
        front = self.front
        if front.obstacle:
            raise Unsuitable(front.obstacle)
        rest = tf.function(
            lambda tensors: self.undoing_if_refused(lambda: front.run_rest(tensors)),
            jit_compile=True,
            autograph=False,
        )
        return lambda batch: rest(front.run_front(without_optionals(batch)))

    def compiled_for(self, scope: str | None) -> Callable[[Any], tuple[Any, Any]]:
        """What a loop calls, by the part of it that XLA compiles."""
        if scope == "rest":
            return self.compiled_after_its_front
        return self.compiled_alone if scope == "step" else self

    def undoing_if_refused(self, run: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        return undoing_if_refused(self.function, run) if self.may_be_refused else run()

    def finish(self, logs: Any, counts: list[Any]) -> Any:
        """The output of a loop, for `unpack`. Numbers share one tensor: each has a fixed cost."""
        logs = self._results.added_to(logs)
        self._numbers = [
            name
            for name, value in logs.items()
            if isinstance(value, tf.Tensor) and (value.shape.rank, value.dtype) == (0, tf.float32)
        ]
        numbers = [logs[name] for name in self._numbers]
        numbers += [tf.cast(count, tf.float32) for count in counts]
        others = {name: value for name, value in logs.items() if name not in self._numbers}
        return tf.stack(numbers), others

    def logs_from(self, outputs: Any) -> dict[str, Any]:
        """For the outputs of a call outside any loop."""
        return dict(sorted(self._results.added_to(outputs).items()))

    def unpack(self, output: Any) -> tuple[dict[str, Any], list[int]]:
        """The logs, sorted as Keras's are, and the counts."""
        numbers, others = output
        numbers = numbers.numpy().tolist()
        logs = {**dict(zip(self._numbers, numbers, strict=False)), **others}
        return dict(sorted(logs.items())), list(map(int, numbers[len(self._numbers) :]))
