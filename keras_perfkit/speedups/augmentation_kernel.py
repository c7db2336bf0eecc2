"""Compiled flips and warps under Keras's image layers."""

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.augmentation import AugmentationKernel
from keras_perfkit.kernels.speedup import KernelSpeedup


class FastAugmentation(KernelSpeedup):
    summary = "Compile the flips and warps of image layers."
    kernel = AugmentationKernel
    layers = ("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomShear")
    lacking = "it has no layer that flips or warps images"

    def estimate(self, forecast: Forecast) -> None:
        forecast.use_kernel("|".join(self.layers), 0.25)
        forecast.seconds["compiling"] += 0.25 * forecast.count_layers("|".join(self.layers))
