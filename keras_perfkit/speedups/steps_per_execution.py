"""Keras's own way to run several steps in a call, which JAX has too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras

from keras_perfkit.engine.session import Session
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.messages.checks import check_integer
from keras_perfkit.records.diagnosis import Advice


class StepsPerExecution(Speedup):
    summary = "Have Keras run 64 steps in each call."
    side_effect = "`steps_per_execution` changes what callbacks see."
    default = 64

    def why_not(self, model: keras.Model) -> str | None:
        return "PyTorch runs one step a call" if keras.backend.backend() == "torch" else None

    def code(self, setting: int) -> str:
        return f"model.steps_per_execution = {setting}"

    def checked(self, model: keras.Model, setting: Any) -> int:
        if reason := self.why_not(model):
            raise ValueError(f"`steps_per_execution` cannot be set, because {reason}.")
        return check_integer("steps_per_execution", setting, 1)

    def apply(self, session: Session, setting: int) -> None:
        session.compile_with(steps_per_execution=setting)

    def advise(self, evidence: Evidence) -> Iterator[Advice]:
        """Only on JAX, since TensorFlow has `fuse_steps`."""
        setup = evidence.circumstances
        is_compiled = setup.uses_xla and not setup.runs_eagerly
        if setup.backend != "JAX" or not is_compiled or evidence.steps_per_call > 1:
            return
        steps = setup.epoch_steps or self.default
        # Steps that fill no call run singly, and Keras would train past a `steps_per_epoch`.
        calls, size = min(
            (sum(divmod(steps, size)), size)
            for size in range(1, self.default + 1)
            if not (setup.has_steps_per_epoch and steps % size)
        )
        # Keras would skip the batches on which a callback acts.
        if size > 1 and not setup.batch_callbacks and not _convolves_on_cpu(evidence):
            forecast = Forecast(evidence)
            forecast.scale(calls / steps, "dispatch")
            yield replace(self.advice(forecast.gain, size), title=f"Run {size} steps in each call.")


def _convolves_on_cpu(evidence: Evidence) -> bool:
    """XLA runs convolutions several times slower inside a loop of steps there."""
    ops = evidence.trace.ops if evidence.trace else ()
    return not evidence.circumstances.has_gpu and any(op.name == "convolution" for op in ops)
