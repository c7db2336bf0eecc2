"""What each loop has measured on a model and its shapes, in this process or an earlier one."""

import sys
from typing import Any

import keras
import msgspec
import tensorflow as tf

from keras_perfkit import backends
from keras_perfkit.fusion.target import Target
from keras_perfkit.internals.keras_models import all_layers, compile_arguments, own_settings
from keras_perfkit.internals.tf_runtime import onednn_is_on
from keras_perfkit.system.remembered import Seconds, key_of
from keras_perfkit.system.settings import SETTINGS


class LoopTimes(msgspec.Struct):
    """By the routes' names. The steps are in the proportions that races have found.

    Attributes:
        failures: Why a loop cannot run the step.
    """

    step_seconds: dict[str, Seconds] = {}
    warm_up_seconds: dict[str, Seconds] = {}
    failures: dict[str, str] = {}
    has_keras_won: bool = False

    def set_pace(self, name: str, step_seconds: float) -> None:
        """The machine's speed drifts, so the others move with this one."""
        drift = step_seconds / self.step_seconds.get(name, step_seconds)
        self.step_seconds = {each: old * drift for each, old in self.step_seconds.items()}
        self.step_seconds[name] = step_seconds

    def seconds_for(self, name: str, steps: int) -> float:
        return self.warm_up_seconds.get(name, 0.0) + steps * self.step_seconds[name]

    def gain(self, name: str, over: str) -> float | None:
        times = self.step_seconds
        return times[over] / times[name] if {name, over} <= times.keys() else None


def name_of_work(target: Target, batch: Any, spec: Any) -> str:
    """The same in each process that runs this model on such batches, whatever its layers' names."""
    model, given = target.model, compile_arguments(target.model) or {}
    layers = [
        (type(layer).__qualname__, layer.dtype_policy.name, _numbers_of(layer))
        for layer in all_layers(model)
    ]
    weights = [(tuple(each.shape), each.trainable) for each in model.weights]
    compiled = keras.tree.flatten([given.get(name) for name in ("optimizer", "loss", "metrics")])
    kinds = [each if isinstance(each, str) else type(each).__name__ for each in compiled]
    sizes = [each.shape[:1] for each in tf.nest.flatten(batch) if isinstance(each, tf.Tensor)]
    versions = (sys.version_info[:2], keras.__version__, tf.__version__)
    devices = backends.current().gpu_names()
    return key_of(target.mode, layers, weights, kinds, spec, sizes, versions, devices)


def key_of_times(work: str, target: Target, *circumstances: object) -> str:
    """Which loop wins also depends on the process's settings, and on what else is on."""
    process = (onednn_is_on(), SETTINGS["intra_op_threads"].read())
    return key_of(work, process, target.transforms, bool(target.model.jit_compile), circumstances)


def _numbers_of(layer: keras.Layer) -> list[tuple[str, Any]]:
    """But for its seed, which may be drawn anew in each process."""
    settings = own_settings(layer).items()
    return sorted(pair for pair in settings if isinstance(pair[1], int) and pair[0] != "seed")
