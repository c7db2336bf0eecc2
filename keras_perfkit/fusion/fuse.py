"""`fuse_steps`: many training steps in one compiled call, through plain `model.fit`."""

from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_perfkit import _compat
from keras_perfkit._checks import check_integer, check_model, check_tensorflow
from keras_perfkit._notices import warn
from keras_perfkit.data.stages import is_tf_dataset
from keras_perfkit.fusion import metrics
from keras_perfkit.fusion.fused_function import FusedFunction
from keras_perfkit.fusion.passes import Passes
from keras_perfkit.fusion.routes import JitChoice, Mode
from keras_perfkit.fusion.stacking import StackedData, stacked
from keras_perfkit.fusion.xla_fitness import convolves_on_cpu
from keras_perfkit.training.chunks import chunk_epochs

ModelT = TypeVar("ModelT", bound=keras.Model)

_METHOD_OF_MODE: dict[Mode, str] = {"train": "fit", "test": "evaluate", "predict": "predict"}
# About what it takes for the time saved in `evaluate` or `predict` to pay for compiling.
BATCHES_WORTH_COMPILING = 512


def fuse_steps(model: ModelT, steps: int = 64, *, jit_compile: JitChoice = "auto") -> ModelT:
    """Makes `model.fit` run up to `steps` steps in each compiled call.

    `fit` trains on the same batches in the same order, and ends with the same weights up to float
    rounding. Batch callbacks fire once per call. The setting outlasts another `compile`, and is
    not saved with the model. `evaluate` and `predict` are fused too, where that gains.

    Args:
        model: A compiled Keras model.
        steps: Steps per call, from 1 to 4096. 1 restores Keras's own `fit`.
        jit_compile: "auto" uses XLA unless it would change the random numbers or is slower. True
            uses it wherever it can compile the step, and False never. Where XLA is left out
            against this choice, a warning says why.

    Returns:
        `model`, changed in place.

    Example:

    ```python
    model.compile(optimizer="adam", loss="mse")
    kp.fuse_steps(model)
    model.fit(x, y, epochs=10)
    ```
    """
    check_tensorflow("`fuse_steps`")
    check_model(model, "`fuse_steps`")
    steps = check_integer("steps", steps, 1, 4096, why="callbacks and Ctrl-C wait for each call")
    if not isinstance(jit_compile, bool) and jit_compile != "auto":
        raise ValueError(f'`jit_compile` must be "auto", True or False. Received: {jit_compile=}.')
    if not model.compiled:
        raise ValueError("`fuse_steps` needs a compiled model. Call `model.compile(...)` first.")
    if _compat.running_fit(model):
        raise RuntimeError("Call `fuse_steps` before `fit`, not from one of its callbacks.")

    metrics.restore(model)
    for mode in _METHOD_OF_MODE:
        setattr(model, f"{mode}_function", None)
        vars(model).pop(f"make_{mode}_function", None)
        if steps > 1:
            vars(model)[f"make_{mode}_function"] = Fusion(model, mode, steps, jit_compile)
    return model


@dataclass(frozen=True)
class Fusion:
    """Replaces `make_train_function` or a sibling, which Keras calls once its data is set up."""

    model: keras.Model
    mode: Mode
    steps: int
    jit_compile: JitChoice

    def __call__(self, force: bool = False) -> None:
        model, name = self.model, f"{self.mode}_function"
        if force or not isinstance(getattr(model, name), FusedFunction):
            getattr(type(model), f"make_{name}")(model, force=force)
            setattr(model, name, FusedFunction(model, self.mode, self.steps, self.jit_compile))
        epochs = _compat.running_epoch_iterator(model, _METHOD_OF_MODE[self.mode])
        if epochs is None or force:
            return
        if obstacle := why_not_fusable(model, self.mode):
            if self.mode == "train":
                warn(f"`fuse_steps` leaves this `fit` as it is, because {obstacle}.")
        elif self.mode == "train":
            metrics.compile_between_epochs(model)
            if not self._stack(epochs) and is_tf_dataset(data := _compat.epoch_data(epochs)):
                _compat.replace_epoch_data(epochs, Passes(data))
            chunk_epochs(epochs, self.steps, lambda chunk: chunk)
        elif self._is_worth_compiling(getattr(model, name), epochs) and self._stack(epochs):
            # `predict` reads from the iterator itself, and passes on a list of what it got.
            is_read = self.mode == "predict"
            chunk_epochs(epochs, self.steps, lambda chunk: iter([chunk]) if is_read else chunk)

    def _stack(self, epochs: Any) -> bool:
        # Convolutions on a CPU take so long that fetching in turn costs nothing, and overlaps best.
        if not convolves_on_cpu(self.model) and (data := stacked(epochs, self.steps)):
            _compat.replace_epoch_data(epochs, data)
        return isinstance(_compat.epoch_data(epochs), StackedData)

    def _is_worth_compiling(self, function: FusedFunction, epochs: Any) -> bool:
        batches = epochs.num_batches or 0
        function.batches_offered += batches
        return batches >= 4 and function.batches_offered >= BATCHES_WORTH_COMPILING


def why_not_fusable(model: keras.Model, mode: Mode) -> str | None:
    if model.run_eagerly:
        return "the model was compiled with `run_eagerly=True`"
    strategy = model.distribute_strategy
    if tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy():
        return f"it runs under {type(strategy).__name__}"
    maker = f"make_{mode}_function"
    if getattr(type(model), maker) is not getattr(keras.Model, maker):
        return f"the model has its own `{maker}`"
    return None


def fusion_of(model: keras.Model) -> Fusion | None:
    maker = vars(model).get("make_train_function")
    return maker if isinstance(maker, Fusion) else None
