"""Runs a TensorFlow train function, and counts its steps and samples.

Keras tells callbacks no batch size, and its batch indices overshoot when an execution of several
steps runs out of data. Counting in Python is free, so it is used wherever the batches pass there.
"""

import math
from time import perf_counter
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.data.reading import batch_size_of, shapes_of
from keras_perfkit.engine.keras_function import SEEDED_STREAM, KerasFunction
from keras_perfkit.engine.logs import as_floats
from keras_perfkit.engine.program import Counted, Program, Runner, Step, StepTransform
from keras_perfkit.engine.replica_counts import ReplicaCounts
from keras_perfkit.engine.replicated import ReplicatedFunction
from keras_perfkit.engine.trace_history import spec_of
from keras_perfkit.internals.keras_loops import keras_fetches_in_python
from keras_perfkit.internals.keras_models import is_stock, samples_in_loss
from keras_perfkit.internals.traced_functions import draws_from_a_seeded_stream

_COUNTS_KEY = "keras_perfkit_counts"


def cheapest_runner(model: keras.Model, data: Any) -> type[Runner]:
    if isinstance(model.train_function, ReplicatedFunction):
        return ReplicatedRunner
    takes_one_batch = is_stock(model.train_function) and model.steps_per_execution == 1
    return PythonRunner if takes_one_batch and isinstance(data, tf.data.Iterator) else GraphRunner


class _TensorFlowRunner(Runner):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._own = KerasFunction(self.model, "train", program.original)
        self._shapes_seen: set[Any] = set()
        self._known_to_be_exact: set[Any] = set()
        self._waited_in_the_check = 0.0

    def check(self, data: Any) -> tuple[Any, str | None]:
        if not (keras_fetches_in_python(self.model) and self._own.is_stock):
            return data, self._why_not(None, data.element_spec)
        started_at = perf_counter()
        fetched = data.get_next_as_optional()
        self._waited_in_the_check = perf_counter() - started_at
        if not fetched.has_value():
            raise StopIteration
        batch = fetched.get_value()
        return iter([batch]), self._why_not(batch, data.element_spec)

    def _why_not(self, batch: Any, element_spec: Any) -> str | None:
        """A loop of short fits cannot afford to ask each time, and its traces stay as they are."""
        key = (shapes_of(batch), repr(element_spec))
        reason = None if key in self._known_to_be_exact else self._why_inexact(batch, element_spec)
        if reason is None:
            self._known_to_be_exact.add(key)
        return reason

    def fallback(self) -> type[Runner]:
        return OutsideRunner

    def compiled_unseen(self, counted: Counted) -> bool:
        """XLA compiles for each shape, also when TensorFlow does not trace again."""
        if not self.model.jit_compile:
            return False
        seen = len(self._shapes_seen)
        self._shapes_seen.add((shapes_of(counted.batch), round(counted.samples / counted.steps, 2)))
        return len(self._shapes_seen) > seen

    def _why_inexact(self, batch: Any, element_spec: Any) -> str | None:
        """Traces what that needs. `batch` is None unless Keras would trace for its shapes."""
        if not self.program.transforms:
            return None
        ours = KerasFunction(self.model, "train", self.program.function)
        if ours.is_stock and not self._own.is_stock:
            return "the model's `train_function` was replaced, and Keras would not make it again"
        if self.model.run_eagerly:
            return None
        # Under XLA, `tf.random` has no streams that a run could repeat.
        may_draw_anew = bool(self.model.jit_compile)
        # Traces of ours from an earlier `fit` stand for those that Keras would have made then.
        if not ours.was_traced and (reason := self._own.why_another_trace_differs(may_draw_anew)):
            return reason
        ours.prepare(batch, element_spec)
        draws = ours.draws_from_a_seeded_stream() if ours.is_stock else self._draws(element_spec)
        return SEEDED_STREAM if draws and not may_draw_anew else None

    def _draws(self, element_spec: Any) -> bool:
        """For a function of the user's own, which shows no trace of its step."""
        strategy, step = self.model.distribute_strategy, self.model.train_step
        function = tf.function(lambda data: strategy.run(step, (data,)))
        try:
            return draws_from_a_seeded_stream(function.get_concrete_function(spec_of(element_spec)))
        except Exception:
            return False  # Then that function does not trace the step either.


class PythonRunner(_TensorFlowRunner):
    """Fetches each batch itself, in one op where Keras takes three."""

    def __call__(self, *arguments: Any) -> Counted:
        started_at, self._waited_in_the_check = perf_counter() - self._waited_in_the_check, 0.0
        self.fetching_since = started_at
        batch = next(arguments[0])
        input_seconds, self.fetching_since = perf_counter() - started_at, None
        logs = as_floats(self.program.function([batch]))
        return Counted(logs, 1, int(batch_size_of(batch)), input_seconds, batch)

    def _why_inexact(self, batch: Any, element_spec: Any) -> str | None:
        if self.program.transforms or self._own.sees_shapes:
            return super()._why_inexact(batch, element_spec)
        # A batch in a list runs on the trace for the dataset's spec, but on other kernels.
        self._own.prepare(batch, element_spec)
        return SEEDED_STREAM if self._own.draws_from_a_seeded_stream() else None


class GraphRunner(_TensorFlowRunner):
    """Counts inside the step, which is exact for any way of running it."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._counter = _StepCounter(self.model)
        self.transforms = (self._counter,)

    def __call__(self, *arguments: Any) -> Counted:
        logs = self.program.function(*arguments)
        return Counted(logs, *self._counter.counts_since_asked(logs))


class _StepCounter(StepTransform):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._counts = ReplicaCounts(model.distribute_strategy, 2)
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        self._steps = self._samples = 0

    def begin_epoch(self, first_step: int) -> None:
        self._steps = self._samples = 0
        self._counts.assign([0, 0])

    def __call__(self, step: Step, batch: Any) -> Any:
        logs, variable = step(batch) or {}, self._counts.variable
        increment = tf.convert_to_tensor([1, batch_size_of(batch)], tf.int64)
        variable.assign_add(increment, read_value=False)
        counts, replicas = variable.read_value(), self._replicas
        # Keras averages outputs over replicas; scaling first turns that into a sum.
        return {**logs, _COUNTS_KEY: counts * replicas if replicas > 1 else counts}

    def counts_since_asked(self, logs: Any) -> tuple[int, int]:
        steps_before, samples_before = self._steps, self._samples
        # A custom `make_train_function` need not pass on the step's outputs.
        steps, self._samples = logs.pop(_COUNTS_KEY, self._counts.variable).numpy().tolist()
        self._steps = steps // self._replicas
        return self._steps - steps_before, self._samples - samples_before


class ReplicatedRunner(_TensorFlowRunner):
    """A prepared function keeps count itself, so workers need not have the same callbacks.

    A fetch includes waiting for the other workers, which only a trace can tell from input.
    """

    def fallback(self) -> type[Runner]:
        return ReplicatedRunner

    def check(self, data: Any) -> tuple[Any, str | None]:
        return data, self._why_inexact(None, data.element_spec)

    def __call__(self, *arguments: Any) -> Counted:
        function = self.program.function
        return Counted(function(*arguments), function.steps_run, function.samples)


class OutsideRunner(_TensorFlowRunner):
    """Leaves the model's function as it is, for a step that must not be traced again."""

    def begin(self, run: Any) -> None:
        self._element_spec, self._most_in_a_call = run.batch_spec, 0

    def begin_epoch(self) -> None:
        self._samples = 0

    def __call__(self, *arguments: Any) -> Counted:
        (iterator,), most = arguments, int(self.model.steps_per_execution)
        if self._own.is_stock and self.model.distribute_strategy is tf.distribute.get_strategy():
            logs, batches = self._own.run_execution(iter(iterator), most, self._element_spec)
            return Counted(logs, len(batches), sum(int(batch_size_of(each)) for each in batches))
        logs = self._own.function(iterator)
        before, self._samples = self._samples, samples_in_loss(self.model)
        samples = max(self._samples - before, 0)
        self._most_in_a_call = max(self._most_in_a_call, samples)
        steps = math.ceil(most * samples / self._most_in_a_call) if samples else most
        return Counted(logs, steps, samples)
