"""Reads the frozen part off a trace of the step, whatever the model or its `train_step` does."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import xxhash

from keras_perfkit.data.purity import is_pure_op
from keras_perfkit.engine.keras_function import SEEDED_STREAM
from keras_perfkit.engine.program import Step
from keras_perfkit.engine.session import Session
from keras_perfkit.internals.keras_models import latest_compile
from keras_perfkit.internals.tf_functions import quick_caller
from keras_perfkit.internals.tf_graphs import is_stateful_op, variables_reader, written_resources
from keras_perfkit.internals.tf_runtime import onednn_is_on, onednn_is_slow_on_one_image
from keras_perfkit.internals.tf_subgraphs import Subgraphs, resource_kind
from keras_perfkit.internals.traced_functions import draws_from_a_seeded_stream, op_types
from keras_perfkit.remembering.dataflow import Dataflow, Op, Part
from keras_perfkit.remembering.layer_calls import Backend, Recorder, Slot, handling_calls
from keras_perfkit.remembering.no_learning import NoLearning
from keras_perfkit.remembering.probe import Function, Probe, Unremembered, settings_of
from keras_perfkit.remembering.prospects import modes_differ_only_in_draws_and_updates
from keras_perfkit.system.gpus import visible_gpus

_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2"}


class GraphBackend(Backend):
    """Of the graph that is being traced."""

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()

    def is_in_the_step(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph and not tf.executing_eagerly()

    def mark(self) -> int:
        return int(self._graph.num_operations())

    def name_of(self, value: Any) -> str | None:
        is_dense = tf.is_symbolic_tensor(value) and value.dtype not in (tf.resource, tf.variant)
        return value.name if is_dense and value.graph is self._graph else None


class TensorFlowProbe(Probe):
    def __init__(self, model: keras.Model, step: Step, spec: Any) -> None:
        self.compiles_each_shape = bool(model.jit_compile)
        self._model, self.is_on_an_accelerator = model, bool(visible_gpus())
        self._error: Exception | None = None
        run = tf.autograph.experimental.do_not_convert(lambda batch: self._run(model, step, batch))
        self._spec, self._compiled = _with_any_batch_size(spec), latest_compile(model)
        trace = tf.function(run).get_concrete_function(self._spec)
        if self._error:
            raise self._error
        if not model.jit_compile and draws_from_a_seeded_stream(trace):
            raise Unremembered(SEEDED_STREAM)
        self.settings = settings_of(model)
        self._graph, self._subgraphs = trace.graph, Subgraphs(trace.graph)
        self._ops = trace.graph.get_operations()
        has_the_fault = onednn_is_on() and onednn_is_slow_on_one_image()
        has_the_fault &= not (self.is_on_an_accelerator or self.compiles_each_shape)
        self.is_slow_on_one_sample = has_the_fault and "Conv2D" in op_types(trace)
        results = {each.name for each in trace.graph.outputs}
        self.flow = Dataflow(
            list(map(self._describe, self._ops)),
            self._calls,
            self._samples,
            self._frozen_captures(model),
            results,
            frozenset(self._learning.watched),
        )

    def _run(self, model: keras.Model, step: Step, batch: Any) -> Any:
        backend = GraphBackend()
        recorder, self._learning = Recorder(backend), NoLearning(backend)
        leaves = tf.nest.flatten(batch)
        self._samples = [backend.name_of(each) if _has_rows(each) else None for each in leaves]
        self._calls = recorder.calls
        try:
            with handling_calls(recorder, backend), Session() as session:
                self._learning.patch(session)
                return model.distribute_strategy.run(step, args=(batch,))
        except Exception as error:
            # The variables that a trace has made get their values only if it ends.
            self._error = error
            return None

    def _describe(self, op: Any) -> Op:
        # A captured weight's placeholder is made where it is first read, but belongs to nobody.
        if op.type == "Placeholder":
            return Op((), (), is_pure=True)
        kinds = self._subgraphs.op_types_in(op.name)
        reads, gives = ([each.name for each in side] for side in (op.inputs, op.outputs))
        return Op(reads, gives, all(map(is_pure_op, kinds)), not _CHECKS.isdisjoint(kinds))

    def _frozen_captures(self, model: keras.Model) -> set[Hashable]:
        stateful = (op for op in self._ops if is_stateful_op(op.type))
        changing = (op for op in stateful if not all(map(is_pure_op, self._kinds_in(op))))
        written = {each.name for op in changing for each in written_resources(op)}
        trainable = {
            id(each.handle) for each in (*model.trainable_weights, *self._learning.variables)
        }
        return {
            name
            for name, outside in self._subgraphs.captures.items()
            if name not in written and id(outside) not in trainable
            if outside.dtype not in (tf.resource, tf.variant) or resource_kind(outside)
        }

    def _kinds_in(self, op: Any) -> set[str]:
        return self._subgraphs.op_types_in(op.name)

    def function(self, slots: list[Slot], checks: Sequence[int] = ()) -> Function:
        given = [str(self._samples[number]) for number in self.flow.inputs(slots, checks)]
        wanted = [str(self.flow.tensor(slot)) for slot in slots]
        names, subgraphs = [self._ops[number].name for number in checks], self._subgraphs
        specs = [_spec_of(self._graph.get_tensor_by_name(name)) for name in given]

        @functools.partial(tf.function, jit_compile=self.compiles_each_shape, autograph=False)
        def frozen_part(*inputs: Any) -> list[Any]:
            return subgraphs.run(dict(zip(given, inputs, strict=True)), wanted, names)

        call = quick_caller(frozen_part.get_concrete_function(*specs))
        return lambda inputs: [
            each.numpy()
            for each in call([tf.constant(x, s.dtype) for x, s in zip(inputs, specs, strict=True)])
        ]

    def holds_in_inference(self, spec: Any) -> bool:
        model = self._model
        if latest_compile(model) is not self._compiled or settings_of(model) != self.settings:
            return False
        has_the_form = repr(_with_any_batch_size(spec)) == repr(self._spec)
        return has_the_form and modes_differ_only_in_draws_and_updates(model)

    def weights_reader(self, part: Part) -> Callable[[], list[np.ndarray]]:
        sources, captures = self.flow.sources(part.features, part.checks), self._subgraphs.captures
        handles = (captures[name] for name in captures if name in sources)
        variables = [
            h for h in handles if h.dtype == tf.resource and resource_kind(h) == "variable"
        ]
        devices = sorted({each.device for each in variables})
        readers = [variables_reader([x for x in variables if x.device == on]) for on in devices]
        return lambda: [np.asarray(each) for read in readers for each in read()]

    def identity(self, part: Part) -> Hashable:
        wanted = [str(self.flow.tensor(slot)) for slot in part.features]
        given = [str(self._samples[n]) for n in self.flow.inputs(part.features, part.checks)]
        checks = [self._ops[number].name for number in part.checks]
        nodes = self._subgraphs.nodes_for([*wanted, *checks], given)
        places = {node.name: number for number, node in enumerate(nodes)}
        ends = [(places.get(name.partition(":")[0]), name.partition(":")[2]) for name in wanted]
        specs = [_spec_of(self._graph.get_tensor_by_name(name)) for name in given]
        digest = xxhash.xxh3_128_digest(b"\0".join(self._subgraphs.signature(nodes, given)))
        return digest, tuple(ends), tuple(specs), self.compiles_each_shape


def _spec_of(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | tf.TensorSpec) and bool(leaf.shape.rank)


def _with_any_batch_size(spec: Any) -> Any:
    return tf.nest.map_structure(
        lambda each: (
            tf.TensorSpec([None, *each.shape[1:]], each.dtype) if _has_rows(each) else each
        ),
        spec,
    )
