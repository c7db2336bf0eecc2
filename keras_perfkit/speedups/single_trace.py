"""One trace of the training step, where Keras makes two."""

import keras

from keras_perfkit.engine.speedup import TransformSpeedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.internals.keras_models import runs_under_a_strategy
from keras_perfkit.transforms.single_trace import SingleTrace

# Of a warm-up, which also builds the variables and optimizes the graph.
_LEFT = 0.75


class TraceOnce(TransformSpeedup):
    summary = "Trace the training step once, and not twice."
    transform = SingleTrace

    def estimate(self, forecast: Forecast) -> None:
        """XLA still compiles for each shape."""
        if forecast.evidence.circumstances.uses_xla:
            forecast.scale(0.95, "compiling")
            return
        seen = forecast.evidence.retracing
        forecast.scale(_LEFT, "compiling")
        is_made_anew = seen.is_avoidable and not seen.changing_shapes
        forecast.scale(_LEFT if is_made_anew else 0.15, "retracing")

    def why_not(self, model: keras.Model) -> str | None:
        if runs_under_a_strategy(model):
            return "it runs under a strategy, where Keras does so itself"
        return "the model was compiled with `run_eagerly=True`" if model.run_eagerly else None
