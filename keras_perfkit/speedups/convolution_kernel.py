"""Each convolution of a step in the form that a CPU runs fastest."""

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.convolution import ConvolutionKernel
from keras_perfkit.kernels.speedup import KernelSpeedup


class FastConvolutions(KernelSpeedup):
    summary = "Run each convolution and its gradients in their fastest form on a CPU."
    kernel = ConvolutionKernel
    layers = ("Conv",)
    lacking = "it has no convolution"

    def estimate(self, forecast: Forecast) -> None:
        setup = forecast.evidence.circumstances
        if not setup.has_gpu:
            grouped = {each.where for each in setup.findings if each.rule == "grouped-convolution"}
            forecast.use_kernel("Conv", 0.04, grouped)
            if grouped:  # Keras has XLA compile each of them.
                forecast.scale(0.5, "compiling")
            if "single-image" in setup.rules_broken:
                forecast.use_kernel("^Conv[12]D$", 0.02)
