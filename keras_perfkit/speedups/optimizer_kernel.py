"""The optimizer's update in one kernel. The loops of fused steps have it already."""

import keras

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.optimizers import OptimizerKernel, suitable_optimizers
from keras_perfkit.kernels.speedup import KernelSpeedup

# To compile the updates of tables, which only a run that repays it does.
_SECONDS_OF_XLA = 0.8
# One op for a variable is so much quicker to trace than Keras's, up to this share of a warm-up.
_TRACING_SECONDS, _VARIABLES_THAT_BREAK_EVEN, _MOST_SPARED = 0.06, 15, 0.6


class FusedUpdates(KernelSpeedup):
    summary = "Update each variable in one op, and an embedding without a dense gradient."
    kernel = OptimizerKernel
    lacking = "it has no SGD, RMSprop, or Adam or AdamW without `amsgrad`"
    serves_inference = False

    def has_work_in(self, model: keras.Model) -> bool:
        return bool(suitable_optimizers(model))

    def estimate(self, forecast: Forecast) -> None:
        variables = forecast.evidence.circumstances.variables
        spared = _TRACING_SECONDS * max(variables - _VARIABLES_THAT_BREAK_EVEN, 0)
        forecast.seconds["compiling"] -= min(spared, _MOST_SPARED * forecast.seconds["compiling"])
        has_a_table = bool(forecast.count_layers("Embedding"))
        if has_a_table and forecast.seconds["optimizer"] > 3 * _SECONDS_OF_XLA:
            forecast.seconds["compiling"] += _SECONDS_OF_XLA
        forecast.scale(0.3 if has_a_table else 0.6, "optimizer")

    def condition(self, setting: bool) -> tuple[str, bool]:
        return "fuse_steps", False
