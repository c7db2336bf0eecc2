"""Attention without einsums, and with a gradient of its own."""

import re

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.attention import AttentionKernel
from keras_perfkit.kernels.speedup import KernelSpeedup


class FastAttention(KernelSpeedup):
    summary = "Run attention as plain matrix products."
    kernel = AttentionKernel
    layers = ("MultiHeadAttention", "QueryAttention")
    lacking = "it has no multi-head attention"

    def estimate(self, forecast: Forecast) -> None:
        """Einsums are mostly transposes, which go."""
        kinds = "Attention|EinsumDense|Softmax"
        share = sum(each.share for each in forecast.layers if re.search(kinds, each.kind or ""))
        in_einsums = min(forecast.share_of_ops("Einsum") / (share or 1), 1)
        forecast.use_kernel(kinds, 0.7 - 0.3 * in_einsums)
