"""Which loops give exactly Keras's result for `accelerate`, and what each is likely to gain."""

import math
import re

import keras

from keras_perfkit.data.reading import shapes_of
from keras_perfkit.engine.compiling import xla_argument_of
from keras_perfkit.fusion import xla_fitness
from keras_perfkit.fusion.cursors import Cursor
from keras_perfkit.fusion.loops import PythonLoop
from keras_perfkit.fusion.routes import LoopMaker, Route
from keras_perfkit.fusion.target import Target
from keras_perfkit.internals.keras_models import all_layers, calls_a_saved_model
from keras_perfkit.internals.tf_runtime import onednn_is_on
from keras_perfkit.system.gpus import visible_gpus

# The share of a step that a trial is expected to save, over the times that it wins and loses.
_XLA_SAVING = 0.35
_XLA_SAVING_ON_CONVOLUTIONS = 0.04
_XLA_SAVING_ON_LARGE_OPS = 0.1
_SAVING_WITHOUT_XLA = 0.04
# What a graph loop saves of a step that is called from Python.
_CALL_SECONDS = 1e-3
# A longer step with attention is mostly products and softmax, at which oneDNN is as good as XLA.
# One with a recurrent kernel is mostly its loops, which are compiled already.
_STEP_SECONDS_OF_LARGE_OPS = 0.005
# A step on a batch of more numbers is mostly moving and multiplying them, however short it is.
_NUMBERS_OF_LARGE_OPS = 2**17

_DRAWS_OTHERWISE_IN_XLA = re.compile(r"Rand(om)?[A-Z]|Gaussian(Noise|Dropout)|AugMix|CutMix|MixUp")
_SLOW_IN_XLA = re.compile(r"(Depthwise|Separable)Conv")


class Prospects:
    """The routes for one spec of batches.

    Attributes:
        direct: The graph loop's step, called from Python.
        single: The transformed step, one a call.
        reference: The function that Keras made, with nothing of ours.
        has_a_front: Whether `xla` runs the step's first ops on TensorFlow's kernels.
        augments: Whether a layer draws numbers that XLA would draw otherwise.
        why_not_xla: If so, `xla` is not to be used. Likewise `why_not_graph`.
    """

    def __init__(self, target: Target, cursor: Cursor) -> None:
        self._model, self._maker = target.model, LoopMaker(target, cursor)
        is_compiled = bool(self._model.jit_compile)
        sizes = (math.prod(n or 1 for n in shape) for shape in shapes_of(cursor.batch()))
        self.has_large_batches = sum(sizes) > _NUMBERS_OF_LARGE_OPS
        self.augments = any(_draws_otherwise(layer, target) for layer in all_layers(self._model))
        lacks_ops = self.augments or xla_fitness.why_xla_cannot_run(self._model, cursor.spec)
        self.has_a_front = bool(lacks_ops) and not is_compiled
        make = self._maker.xla_loop_after_the_front if self.has_a_front else self._maker.xla_loop
        self.xla = Route(make, "XLA", uses_xla=True)
        self.graph = Route(self._maker.graph_loop, "graph")
        self.direct = Route(self._maker.direct_loop, "direct")
        self.single = Route(lambda: PythonLoop(target.keras_function), "single", is_compiled)
        self.reference = Route(lambda: PythonLoop(target.original), "Keras", is_compiled)
        self.why_not_xla = None if is_compiled else self._why_not_to_add_xla(target, cursor)
        self.why_not_graph = self._why_xla_must_stay(target) if is_compiled else None

    @property
    def has_a_loop(self) -> bool:
        return not {"While", "StatelessWhile"}.isdisjoint(self._maker.traced_ops())

    @property
    def convolves(self) -> bool:
        """On a CPU. Sure only once a loop has traced the step."""
        return xla_fitness.convolves_on_cpu(self._model, self._maker.traced_ops())

    def likely_saving(self, route: Route, leader: Route, step_seconds: float) -> float:
        """As a share of the step."""
        if route is self.graph and leader is self.direct:
            return min(_CALL_SECONDS / step_seconds, 0.5)
        if route is self.graph:
            return _SAVING_WITHOUT_XLA
        is_tuned = self._has_a_compiled_loop or (self._attends and onednn_is_on())
        if self.has_large_batches or (step_seconds > _STEP_SECONDS_OF_LARGE_OPS and is_tuned):
            return min(self.xla_saving, _XLA_SAVING_ON_LARGE_OPS)
        return self.xla_saving

    @property
    def _has_a_compiled_loop(self) -> bool:
        return "XlaDynamicUpdateSlice" in self._maker.traced_ops()

    @property
    def _attends(self) -> bool:
        ops = self._maker.traced_ops()
        return "Softmax" in ops and not ops.isdisjoint(("Einsum", "BatchMatMulV2"))

    @property
    def xla_saving(self) -> float:
        if not self.convolves:
            return _XLA_SAVING
        ops = " ".join(self._maker.traced_ops())
        return 0.0 if onednn_is_on() or _SLOW_IN_XLA.search(ops) else _XLA_SAVING_ON_CONVOLUTIONS

    def hides_its_ops(self) -> bool:
        return any(map(calls_a_saved_model, all_layers(self._model)))

    def _why_not_to_add_xla(self, target: Target, cursor: Cursor) -> str | None:
        if target.jit_compile is False:
            return "it was turned off"
        if xla_argument_of(self._model) is False:
            return "`compile` was given `jit_compile=False`"
        if reason := xla_fitness.why_xla_cannot_run(self._model, cursor.spec, but_for_front=True):
            return reason
        if visible_gpus():
            return "`compile` left it out"
        for layer in all_layers(self._model):
            if _draws_otherwise(layer, target) and not xla_fitness.is_preprocessing(layer):
                return f"layer {layer.name!r} would draw other random numbers"
        return None

    def _why_xla_must_stay(self, target: Target) -> str | None:
        if target.jit_compile is False or xla_argument_of(self._model) != "auto":
            return "the model was compiled with it"
        if visible_gpus():
            return "it is Keras's default on a GPU, where a step may not fit into memory without it"
        if self._maker.draws_random_numbers():
            return "the step would draw other random numbers without it"
        return None


def _draws_otherwise(layer: keras.Layer, target: Target) -> bool:
    return target.mode == "train" and bool(_DRAWS_OTHERWISE_IN_XLA.match(type(layer).__name__))
