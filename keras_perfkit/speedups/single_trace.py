"""One trace of the training step, where Keras makes two."""

import keras

from keras_perfkit.engine.speedup import TransformSpeedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.internals.keras_models import runs_under_a_strategy
from keras_perfkit.transforms.single_trace import SingleTrace


class TraceOnce(TransformSpeedup):
    summary = "Trace the training step once, and not twice."
    transform = SingleTrace

    def estimate(self, forecast: Forecast) -> None:
        forecast.scale(0.7, "compiling")

    def why_not(self, model: keras.Model) -> str | None:
        if runs_under_a_strategy(model):
            return "it runs under a strategy, where Keras does so itself"
        return "the model was compiled with `run_eagerly=True`" if model.run_eagerly else None
