"""Remembered features on TensorFlow. The part and the rest of the step are two graphs."""

import functools
import itertools
from time import perf_counter
from typing import Any

import tensorflow as tf

from keras_perfkit.data.passes import Passes
from keras_perfkit.data.reading import batch_size_of, shapes_of, without_optionals
from keras_perfkit.engine.keras_function import CHANGED_SETTINGS, KerasFunction
from keras_perfkit.engine.logs import as_floats
from keras_perfkit.engine.program import Counted, Program, TransformedStep
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.trace_history import spec_of
from keras_perfkit.internals.keras_loops import epoch_data, why_the_loop_is_not_stock
from keras_perfkit.internals.keras_models import output_loss_trackers
from keras_perfkit.internals.tf_functions import quick_caller
from keras_perfkit.remembering.dataflow import Part
from keras_perfkit.remembering.frozen_part import FrozenPart
from keras_perfkit.remembering.layer_calls import Form, handling_calls
from keras_perfkit.remembering.probe import Probe, Unremembered, settings_of
from keras_perfkit.remembering.runner import FeatureRunner, Finding
from keras_perfkit.remembering.tensorflow_probe import GraphBackend, TensorFlowProbe


def why_not(run: Run) -> str | None:
    if run.model.run_eagerly or tf.config.functions_run_eagerly():
        return "the model runs eagerly"
    return why_the_loop_is_not_stock(run.model, run.mode)


def take_on(run: Run, finding: Finding) -> None:
    """Looks now, so that fused steps can have a run in which there is nothing to remember."""
    if not (finding.frozen or finding.why_not):
        finding.look(functools.partial(_probe, run, finding.memory.in_training))
    if finding.frozen:
        run.use_runner(TensorFlowRunner, finding)
        if run.mode == "train":
            run.session.set(finding.memory, in_training=finding.frozen)
        if isinstance(data := epoch_data(run.epoch_iterator), tf.data.Dataset):
            run.session.set(run.epoch_iterator, _distributed_dataset=Passes(data))


def _probe(run: Run, in_training: FrozenPart | None) -> Probe:
    model = run.model
    own = KerasFunction(model, run.mode, getattr(model, f"{run.mode}_function"))
    if reason := own.why_another_trace_differs(may_draw_anew=bool(model.jit_compile)):
        raise Unremembered(reason)
    if own.history.is_outdated():
        raise Unremembered(CHANGED_SETTINGS)
    spec = spec_of(run.batch_spec)
    # To trace a large part again can take as long as to run it on a thousand samples.
    if in_training and run.mode == "test" and in_training.serves_validation(spec):
        return in_training.probe
    # Stand-ins for layers change what is called.
    transforms = [kind(model, *rest) for kind, *rest in run.transforms if kind.changes_only_speed]
    step = TransformedStep(getattr(model, f"{run.mode}_step"), transforms)
    return TensorFlowProbe(model, step, spec)


class TensorFlowRunner(FeatureRunner):
    def __init__(self, program: Program, finding: Finding) -> None:
        super().__init__(program, finding)
        self._own = KerasFunction(self.model, program.mode, program.original)
        self._traced_for: dict[Any, Any] = {}
        self._steps: dict[Any, Any] = {}

    def begin(self, run: Run) -> None:
        super().begin(run)
        self._spec = run.batch_spec
        self._spec_key = repr(self._spec)

    def __call__(self, *arguments: Any) -> Counted:
        logs, steps, samples, waited, batch = None, 0, 0, 0.0, None
        batches = itertools.islice(arguments[0], int(self.model.steps_per_execution))
        started_at = perf_counter()
        for batch in batches:
            waited += perf_counter() - started_at
            logs = as_floats(self.run_step(batch))
            steps, samples = steps + 1, samples + int(batch_size_of(batch))
            started_at = perf_counter()
        if not steps:
            raise StopIteration
        return Counted(logs, steps, samples, waited, batch)

    def frozen_part_for(self, batch: Any) -> FrozenPart | None:
        """Keras keeps to a trace's settings, but traces a new shape with the present ones."""
        frozen, key = self.finding.frozen, (self._spec_key, shapes_of(batch))
        if frozen and key not in self._traced_for:
            with self._own.as_traced_for(batch, self._spec):
                is_unchanged = settings_of(self.model) == frozen.probe.settings
            # The log of each output's loss depends on the shapes that Keras has traced for.
            spec = self._own.spec_traced_for(batch, self._spec)
            spec = spec if output_loss_trackers(self.model) else spec_of(self._spec)
            self._traced_for[key] = (repr(spec), spec) if is_unchanged else None
        return frozen if frozen and self._traced_for[key] else None

    def leaves_of(self, batch: Any) -> list[Any]:
        return list(tf.nest.flatten(batch))

    def step_on(self, batch: Any, frozen: FrozenPart, features: list[Any]) -> Any:
        name, spec = self._traced_for[self._spec_key, shapes_of(batch)]
        part, key = frozen.part, (name, id(frozen.part))
        if key not in self._steps:
            with self._own.as_traced_for(batch, self._spec):
                self._steps[key] = self._trace(part, spec), part
        step, _ = self._steps[key]
        tensors = [tf.constant(x, f.dtype) for x, f in zip(features, part.forms, strict=True)]
        leaves = tf.nest.flatten(without_optionals(batch), expand_composites=True)
        return functools.partial(step, [*(each for each in leaves if each is not None), *tensors])

    def _trace(self, part: Part, spec: Any) -> Any:
        shapes = (each.shape for each in tf.nest.flatten(spec) if each is not None)
        sizes = {shape[0] for shape in shapes if shape.rank}
        size = sizes.pop() if len(sizes) == 1 else None

        @tf.autograph.experimental.do_not_convert
        def step(leaves: list[Any], features: list[Any]) -> Any:
            batch = tf.nest.pack_sequence_as(spec, leaves)
            stand_in = part.stand_in(features, functools.partial(_unread, size))
            with handling_calls(stand_in, GraphBackend()):
                logs = self.model.distribute_strategy.run(self.program.step, args=(batch,))
            if stand_in.unanswered:
                raise Unremembered("the step does not call its layers the same way each time")
            return logs

        specs = [tf.TensorSpec([size, *form.shape[1:]], form.dtype) for form in part.forms]
        function = tf.function(step, jit_compile=bool(self.model.jit_compile))
        return quick_caller(function.get_concrete_function(tf.nest.flatten(spec), specs))

    def run_as_keras(self, batch: Any) -> Any:
        return self._keras.run_one(batch, self._spec)

    @functools.cached_property
    def _keras(self) -> KerasFunction:
        program = self.program
        return KerasFunction(self.model, program.mode, program.function, program.original)


def _unread(size: int | None, form: Form) -> Any:
    """Only what is pruned reads it, so its value does not count."""
    shape = [size, *form.shape[1:]]
    zeros = tf.broadcast_to(tf.zeros([], form.dtype), [each or 1 for each in shape])
    return tf.raw_ops.PlaceholderWithDefault(input=zeros, shape=shape)
