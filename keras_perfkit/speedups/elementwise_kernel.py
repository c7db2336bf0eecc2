"""Normalization, dropout and GELU in fewer passes over memory."""

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.elementwise import ElementwiseKernel
from keras_perfkit.kernels.speedup import KernelSpeedup


class FewerPasses(KernelSpeedup):
    summary = "Run layer and group normalization, dropout and GELU in fewer passes."
    kernel = ElementwiseKernel
    layers = ("LayerNormalization", "GroupNormalization", "Dropout")
    lacking = "it has no dropout, and no layer or group normalization"

    def estimate(self, forecast: Forecast) -> None:
        forecast.use_kernel("|".join(self.layers), 0.6)
