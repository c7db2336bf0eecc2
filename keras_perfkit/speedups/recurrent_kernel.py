"""LSTM and GRU layers on a compiled loop, where cuDNN does not run them."""

from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.kernels.recurrent import BATCHES_FOR_AN_UNKNOWN_LENGTH, RecurrentKernel
from keras_perfkit.kernels.speedup import KernelSpeedup

# To compile its loops, which only a run that repays it does.
_SECONDS_OF_XLA = 1.0


class FastRecurrence(KernelSpeedup):
    summary = "Run LSTM and GRU layers on a compiled loop."
    kernel = RecurrentKernel
    layers = ("LSTMCell", "GRUCell")
    lacking = "it has no LSTM or GRU"

    def estimate(self, forecast: Forecast) -> None:
        setup = forecast.evidence.circumstances
        is_too_short = setup.shapes_may_vary and forecast.steps < BATCHES_FOR_AN_UNKNOWN_LENGTH
        if not (setup.has_gpu or is_too_short):
            before = forecast.stepping
            forecast.use_kernel("(?<!Conv)LSTM|GRU|Bidirectional", 0.5)
            if before - forecast.stepping > _SECONDS_OF_XLA:
                forecast.seconds["preparing"] += _SECONDS_OF_XLA
