"""oneDNN on or off. Each wins on some processors and models."""

import os

import keras

from keras_perfkit.engine.speedup import ProcessSetting
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.records.choices import Pace
from keras_perfkit.system import cpu
from keras_perfkit.system.gpus import visible_gpus
from keras_perfkit.system.settings import ONEDNN_VARIABLE, onednn_is_on

_STEP_SECONDS_OF_SMALL_OPS = 0.01
# A command that has run this often can afford one run that may well be slower.
_MANY_RUNS = 10


class OneDnn(ProcessSetting):
    summary = "Run CPU ops on oneDNN's kernels, or with False on Eigen's."
    argument = "onednn"

    def why_not(self, model: keras.Model) -> str | None:
        return "it runs on a GPU" if visible_gpus() else None

    def estimate(self, forecast: Forecast) -> None:
        if not forecast.evidence.circumstances.uses_onednn:
            forecast.use_kernel("Conv(?!3D)|Pooling2D", 0.6)
            forecast.use_kernel("(Conv|Pooling)3D", 0.15)  # Eigen's gradients are very slow.

    def settings_to_try(self, model: keras.Model) -> list[bool]:
        """`accelerate` turns it on where it can, unless the user has chosen."""
        return [not (onednn_is_on() or (cpu.has_avx2() and ONEDNN_VARIABLE not in os.environ))]

    def worth_a_run(self, pace: Pace, runs: int) -> bool | None:
        """`accelerate` begins with it on. It loses on small ops, and XLA has kernels of its own."""
        has_small_ops = pace.has_a_loop or pace.step_seconds < _STEP_SECONDS_OF_SMALL_OPS
        is_likely = has_small_ops and not (pace.convolves or pace.uses_xla)
        return not onednn_is_on() if (is_likely and onednn_is_on()) or runs >= _MANY_RUNS else None
