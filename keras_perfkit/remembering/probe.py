"""One recorded run of a step, which can then compute any of its frozen tensors."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np

from keras_perfkit.internals.keras_models import all_layers
from keras_perfkit.remembering.dataflow import Dataflow, Part
from keras_perfkit.remembering.layer_calls import Slot

# Takes the batch's tensors that `Dataflow.inputs` names.
Function = Callable[[list[np.ndarray]], list[np.ndarray]]
_STATE = {"built", "call", "compiled", "training", "_called", "_jax_state_synced"}


class Unremembered(Exception):
    """Why a step runs as Keras has it."""


class Probe:
    """Each backend has one.

    Attributes:
        settings: Of the model, as it was recorded.
        compiles_each_shape: Whether its functions do, so that they are best given whole batches.
        is_on_an_accelerator: Whether features must be copied between the step and the host.
        is_slow_on_one_sample: Whether oneDNN takes far longer for that than for two.
    """

    flow: Dataflow
    settings: list[Any]
    compiles_each_shape = is_on_an_accelerator = is_slow_on_one_sample = False
    _model: keras.Model

    @property
    def is_coarse(self) -> bool:
        """Whether products may be rounded to 16 bits or so."""
        return bool(self.is_on_an_accelerator or self._model.compute_dtype != "float32")

    def function(self, slots: list[Slot], checks: Sequence[int] = ()) -> Function:
        raise NotImplementedError

    def holds_in_inference(self, spec: Any) -> bool:
        """Whether the test step, on such batches, computes each frozen tensor as this step did."""
        return False

    def weights_reader(self, part: Part) -> Callable[[], list[np.ndarray]]:
        """For all that the part depends on and that could be assigned to."""
        raise NotImplementedError

    def identity(self, part: Part) -> Hashable:
        """Equal for parts that compute the same, also in another mode or after a `compile`."""
        raise NotImplementedError


def settings_of(model: keras.Model) -> list[Any]:
    """Those in Python that decide what its layers compute."""
    return [
        (
            id(layer),
            layer.trainable,
            layer.dtype_policy.name,
            *(each.trainable for each in vars(layer).get("_trainable_variables", ())),
            *(item for item in vars(layer).items() if _is_setting(layer, *item)),
        )
        for layer in all_layers(model)
    ]


def _is_setting(layer: keras.Layer, name: str, value: Any) -> bool:
    if name.startswith("stop_") or name in _STATE:
        return False
    # A model's functions are those of its steps, and ours.
    is_its_function = inspect.isfunction(value) and not isinstance(layer, keras.Model)
    return is_its_function or isinstance(value, int | float | str)
