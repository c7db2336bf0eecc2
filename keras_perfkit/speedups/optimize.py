"""`optimize`: the same model, with stand-ins that train it faster."""

import functools
from typing import Any, TypeVar

import keras

from keras_perfkit.engine.following import follow
from keras_perfkit.engine.plan import Plan
from keras_perfkit.engine.program import StepTransform
from keras_perfkit.engine.retracing import retracing
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session, sessions_of
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.internals.keras_models import all_layers
from keras_perfkit.layer_graph import kinds
from keras_perfkit.layer_graph.graph import LayerGraph
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.rewriting.attaching import attach_stand_ins, missing_stand_in
from keras_perfkit.rewriting.stand_in_notes import decisions_of_stand_ins
from keras_perfkit.rewriting.summary import publish, summarize
from keras_perfkit.rewriting.verify import compare_outputs

ModelT = TypeVar("ModelT", bound=keras.Model)


def optimize(model: ModelT, *, sample: Any = None, verbose: bool = True) -> ModelT:
    """Makes a model train faster, in place, and learn the same.

    Batch norm runs on the fused kernel, a bias is not added while batch norm cancels it, and
    channels_first layers compute with the channels last. The layers, their weights, the config and
    the optimizer stay as they are. The setting outlasts `compile`, and is not saved with the model.

    Args:
        model: A Keras model. It need not be built or compiled.
        sample: A batch of inputs, to compare the outputs before and after on.
        verbose: Print the summary, which is also the model's `rewrite_summary`.

    Returns:
        `model`, changed in place.

    Example:

    ```python
    model = keras.applications.ResNet50(weights=None)
    kp.optimize(model)
    ```
    """
    speedup = Optimize()
    speedup.check_caller(model)
    # No inputs are made up, since a call may draw random numbers or count.
    check = "no `sample` to compare the outputs on"
    if sample is not None:
        check = compare_outputs("optimize", model, sample, _with_stand_ins)
    speedup.use(model, True)
    graph, compilation = LayerGraph(model), "left as it is, with the optimizer and its state"
    summary = summarize("optimize", graph, decisions_of_stand_ins(graph), check, compilation)
    publish("optimize", summary, sessions_of(model)[speedup.id], verbose)
    return model


def _with_stand_ins(session: Session) -> keras.Model:
    attach_stand_ins(session, all_layers(session.model))
    return session.model


class _StandIns(StepTransform):
    """Only while the step is traced, so that Keras's own function stays as it is."""

    changes_only_speed = serves_inference = True

    def patch(self, session: Session) -> None:
        attach_stand_ins(session, all_layers(self.model))


class Optimize(Speedup):
    summary = "Run batch norm on TensorFlow's fused kernel."
    serves_inference = True

    def why_not(self, model: keras.Model) -> str | None:
        if any(kinds.is_batch_norm(x) or kinds.is_channels_first(x) for x in all_layers(model)):
            return None
        return "it has no batch norm, and no channels_first layer"

    def estimate(self, forecast: Forecast) -> None:
        if not forecast.share_of_ops("FusedBatchNorm"):
            forecast.use_kernel("BatchNormalization", 0.3)

    def code(self, setting: bool) -> str:
        return "kp.optimize(model)"

    def use(self, model: keras.Model, setting: Any) -> None:
        """A second time it only reaches the layers that are new, so that traces can stay."""
        if session := sessions_of(model).get(self.id):
            self.check_caller(model)
            self.apply(session, self.checked(model, setting))
        else:
            super().use(model, setting)

    def accelerate(self, session: Session, plan: Plan) -> None:
        follow(session, functools.partial(self._set_up, plan))

    def _set_up(self, plan: Plan, run: Run) -> None:
        layers = all_layers(run.model)
        norms = [each.trainable for each in layers if kinds.is_batch_norm(each)]
        if not runs_on_tensorflow() or run.model.jit_compile or run.model.run_eagerly:
            if run.mode == "train":
                plan.leave_out(self.id, "it gains only in a graph of TensorFlow's own kernels")
        elif run.mode == "train" or not all(norms):
            plan.transform_step(self.id, run, _StandIns)

    def apply(self, session: Session, setting: bool) -> None:
        layers = all_layers(session.model)
        if any(missing_stand_in(session, layer) for layer in layers):
            with retracing(session, self.id):
                attach_stand_ins(session, layers)
