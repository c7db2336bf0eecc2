"""16-bit computation in the layers that are made from now on."""

from collections.abc import Iterator

import keras

from keras_perfkit.engine.session import Session
from keras_perfkit.engine.speedup import ProcessSetting
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.records.diagnosis import Advice
from keras_perfkit.system.gpus import visible_gpus
from keras_perfkit.system.settings import best_mixed_policy


class MixedPrecision(ProcessSetting):
    summary = "Use the GPU's Tensor Cores."
    side_effect = "16-bit precision changes the results slightly."
    changes_learning = True
    argument = "mixed_precision"
    default = "auto"

    def settings_to_try(self, model: keras.Model) -> list[str]:
        return [best_mixed_policy() or ("mixed_float16" if visible_gpus() else "mixed_bfloat16")]

    def code(self, setting: str) -> str:
        return f"{super().code(setting)}  # before building the model"

    def apply(self, session: Session, setting: str) -> None:
        session.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy(setting)

    def advise(self, evidence: Evidence) -> Iterator[Advice]:
        if evidence.steady_trace and "no-mixed-precision" in evidence.circumstances.rules_broken:
            yield self.advice(None, self.default)
