"""Ranks the loops that could run a model's steps."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from keras_perfkit.fusion import xla_fitness
from keras_perfkit.fusion.cursors import Cursor, StackCursor
from keras_perfkit.fusion.loops import DirectLoop, FetchLoop, Loop, PythonLoop, StackLoop, XlaScope
from keras_perfkit.fusion.step import KerasOnly, StepTracer, Unsuitable
from keras_perfkit.fusion.target import Target
from keras_perfkit.internals.keras_models import output_loss_trackers
from keras_perfkit.internals.traced_functions import op_types
from keras_perfkit.system.gpus import visible_gpus


@dataclass(eq=False)
class Route:
    """A loop to try. `reason` says why no better one is used, and is told once this one works."""

    make_loop: Callable[[], Loop]
    description: str
    uses_xla: bool = False
    reason: str | None = None
    is_proven: bool = False

    @functools.cached_property
    def loop(self) -> Loop:
        return self.make_loop()


def rank_routes(target: Target, cursor: Cursor) -> tuple[list[Route], Route | None]:
    """The routes, best first, and a rival that may turn out faster than the first if timed."""
    model, maker = target.model, LoopMaker(target, cursor)
    python = Route(lambda: PythonLoop(target.keras_function), "one step a call", model.jit_compile)
    graph = Route(maker.graph_loop, "its loop without XLA")
    xla = Route(maker.xla_loop, "its steps in XLA", uses_xla=True)
    if model.run_eagerly:
        return [python], None
    # Keras keeps no trace of "auto", which it makes True on a GPU and False on a CPU.
    is_declined = target.jit_compile == "auto" and visible_gpus() and not model.jit_compile
    if target.jit_compile is False or is_declined:
        return [graph, python], None
    graph.reason = xla_fitness.why_xla_cannot_run(model, cursor.spec)
    if graph.reason:
        return [graph, python], None
    if model.jit_compile and visible_gpus():
        return [xla, python], None  # There, Keras's own XLA is likely to beat a loop without it.
    if target.is_xla_asked_for:
        return [xla, graph, python], None
    doubt = None
    if xla_fitness.shapes_may_vary(cursor.spec):
        doubt = "the batches may vary in shape, and XLA compiles once for each"
    elif maker.convolves_on_cpu():
        doubt = "XLA takes long to compile convolutions, and on a CPU it often runs them slower"
    if doubt:
        graph.reason = f"{doubt}. A long run tries it too; `jit_compile=True` uses it at once"
        return [graph, python], xla
    return [xla, graph, python], graph


class LoopMaker:
    """Traces the step in the way that each loop needs, and only when that loop is tried."""

    def __init__(self, target: Target, cursor: Cursor) -> None:
        self._target = target
        self._model = target.model
        self._batch, self._spec = cursor.batch(), cursor.spec
        self._is_stacked = isinstance(cursor, StackCursor)

    def convolves_on_cpu(self) -> bool:
        """The layers tell without a trace, unless one of them hides its ops as a Hub layer does."""
        if xla_fitness.convolves_on_cpu(self._model):
            return True
        try:
            return xla_fitness.convolves_on_cpu(self._model, self._xla_ops)
        except KerasOnly:
            raise
        except Exception:
            # The XLA loop meets the same error, and the next route then gets its turn.
            return False

    def traced_ops(self) -> set[str]:
        """Those of a trace that a loop has made. Empty before the first."""
        return self._target.graph_step.ops or self._target.xla_step.ops

    def draws_random_numbers(self) -> bool:
        return xla_fitness.draws_random_numbers(self._xla_ops)

    def graph_loop(self) -> Loop:
        step = self._target.graph_step
        if self._is_stacked:
            return self._stack_loop(step, None)
        return FetchLoop(step, None, self._trace_for_any_batch())

    def direct_loop(self) -> Loop:
        return DirectLoop(self._target.graph_step, self._trace_for_any_batch())

    def _trace_for_any_batch(self) -> bool:
        """Gives whether a trace for each shape is needed all the same."""
        step = self._target.graph_step
        if not self._model.built:
            # As in a plain `fit`, the model is built from the shape of a real batch.
            step.trace(self._batch, self._spec)
        with self._target.keras_function.as_traced_for(self._batch, self._spec):
            step.trace_for(self._spec)
        # The log of each output's loss depends on the shapes that Keras has traced for.
        return self._target.keras_function.sees_shapes and bool(output_loss_trackers(self._model))

    def xla_loop(self) -> Loop:
        step, is_asked_for = self._target.xla_step, self._target.is_xla_asked_for
        if xla_fitness.draws_other_numbers_in_xla(self._xla_ops) and not is_asked_for:
            raise Unsuitable(
                "the step draws random numbers that XLA draws differently, so the weights would "
                "differ from a plain `fit`. To accept that, pass `jit_compile=True`"
            )
        if not self._is_stacked:
            return FetchLoop(step, "step", per_shape=True)
        # On a CPU, convolutions run several times slower inside an XLA loop than outside one.
        return self._stack_loop(step, "step" if self.convolves_on_cpu() else "loop")

    def xla_loop_after_the_front(self) -> Loop:
        step = self._target.xla_step
        if not self._is_stacked:
            return FetchLoop(step, "rest", per_shape=True)
        if step.trace(self._batch, self._spec).front.takes_stacks and not self.convolves_on_cpu():
            return self._stack_loop(step, "loop", front_goes_first=True)
        return self._stack_loop(step, "rest")

    def _stack_loop(
        self, step: StepTracer, scope: XlaScope, front_goes_first: bool = False
    ) -> Loop:
        return StackLoop(step, scope, self._target.mode == "predict", front_goes_first)

    @functools.cached_property
    def _xla_ops(self) -> set[str]:
        return op_types(self._target.xla_step.trace(self._batch, self._spec).function)
