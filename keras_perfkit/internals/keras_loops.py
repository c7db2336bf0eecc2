"""The data and the functions of `fit`, `evaluate` and `predict`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
from packaging.version import Version

from keras_perfkit.internals.keras_models import is_stock, runs_under_a_strategy
from keras_perfkit.internals.lookup import local_of, locals_on_stack, private, private_module

# One item of Keras's epoch loop: first batch index, last batch index, what to train on.
EpochItem = tuple[int, int, Any]
KERAS_BATCH_SIZE = 32
_KERAS = Version(keras.__version__)


class FitLocals(NamedTuple):
    """The parts of a running `Model.fit`, which Keras shows to no callback."""

    model: keras.Model
    epoch_iterator: Any
    callbacks: keras.callbacks.CallbackList
    data: Any


def fits_in_this_thread() -> Iterator[FitLocals]:
    """Innermost first."""
    for names in locals_on_stack("fit"):
        # Until it has made this, it is still building the model.
        if isinstance(names.get("callbacks"), keras.callbacks.CallbackList):
            yield FitLocals(
                *(local_of(names, n) for n in ("self", "epoch_iterator", "callbacks", "x"))
            )


def epoch_iterator_class() -> Any:
    return private(private_module("keras.src.trainers.epoch_iterator"), "EpochIterator")


def array_batch_size(epoch_iterator: Any) -> int | None:
    """Where Keras makes the batches."""
    adapter = epoch_iterator.data_adapter
    return int(adapter.batch_size) if is_array_adapter(adapter) else None


def validation_iterator(model: keras.Model) -> Any:
    """Of the running `fit`, from its first validation on. Else None."""
    return getattr(model, "_eval_epoch_iterator", None)


def validation_batches(model: keras.Model) -> int | None:
    """Of the running `fit`. None if their number is not known."""
    return getattr(validation_iterator(model), "num_batches", None)


def fit_locals_of(model: keras.Model) -> dict[str, Any]:
    """Its arguments by their names, among others. Empty if this thread runs no `fit` of it."""
    return next((dict(each) for each in locals_on_stack("fit") if each.get("self") is model), {})


# The method that each backend's `fit` calls first, with the argument "fit".
FIRST_CALL_OF_FIT = "_assert_compile_called"


def regrouped(
    regroup: Callable[[Iterator[EpochItem]], Iterator[EpochItem]], enumerate_epoch: Any
) -> Iterator[Any]:
    """Goes round an epoch iterator's `_enumerate_iterator`, whose items are one execution each."""
    if Version("3.11") <= _KERAS:
        return regroup(enumerate_epoch())
    # Older loops have one index, for both the begin and the end hook.
    items = regroup((step, step, data) for step, data in enumerate_epoch())
    return ((first, data) for first, _, data in items)


def steps_left(epoch_iterator: Any, begin: int) -> int:
    """The most that Keras's loop runs in this epoch, from the execution that it has just begun."""
    left = epoch_iterator.steps_per_epoch - begin if epoch_iterator.steps_per_epoch else sys.maxsize
    if batches := private(epoch_iterator, "_num_batches"):
        before = private(epoch_iterator, "_steps_seen") - epoch_iterator.steps_per_execution
        left = min(left, batches - before)
    return int(left)


def epoch_data(epoch_iterator: Any) -> Any:
    """What Keras calls `iter` on, for each pass over the data."""
    return private(epoch_iterator, "_distributed_dataset")


def data_adapters() -> Any:
    return private_module("keras.src.trainers.data_adapters")


def data_adapter(x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
    """What `fit` reads this data through, with `get_tf_dataset()` and `num_batches`."""
    return private(data_adapters(), "get_data_adapter")(x, y, sample_weight, **options)


def is_array_adapter(adapter: Any) -> bool:
    return type(adapter).__name__ == "ArrayDataAdapter"


def is_tf_data_adapter(adapter: Any) -> bool:
    return type(adapter).__name__ == "TFDatasetAdapter"


def array_slicing() -> Any:
    """The module with `train_validation_split` and `convert_to_sliceable`."""
    return private_module("keras.src.trainers.data_adapters.array_slicing")


def why_the_loop_is_not_stock(model: keras.Model, mode: str) -> str | None:
    """Of the function that TensorFlow's `fit`, `evaluate` or `predict` calls for each batch."""
    if runs_under_a_strategy(model):
        return f"it runs under {type(model.distribute_strategy).__name__}"
    maker = f"make_{mode}_function"
    if getattr(type(model), maker) is not getattr(keras.Model, maker):
        return f"the model has its own `{maker}`"
    function = getattr(model, f"{mode}_function")
    if function is not None and not is_stock(function):
        return f"the model has its own `{mode}_function`"
    return None


def python_pass_starters(adapter: Any) -> list[str]:
    """The attributes that a data adapter calls to read a generator, or a workerless `PyDataset`."""
    names = ("generator", "_finite_generator", "_infinite_generator")
    return [name for name in names if hasattr(adapter, name)]


def keras_fetches_in_python(model: keras.Model) -> bool:
    """Whether the train and test functions pass each batch to the step, and not its iterator."""
    return Version("3.16") <= _KERAS and model.steps_per_execution == 1


def traced_step_of(function: Any) -> Any:
    """The `tf.function` of one step in a function that Keras made. None in any other."""
    if not is_stock(function):
        return None
    if inspect.isfunction(function) and function.__name__ == "function":
        step = local_of(inspect.getclosurevars(function).nonlocals, "one_step_on_data")
        function = inspect.unwrap(step, stop=lambda each: not inspect.isfunction(each))
    return function if hasattr(function, "get_concrete_function") else None


def jax_stacks_batches(epoch_iterator: Any) -> bool:
    """Whether the iterator gives all batches of an execution at once, for `batches_in_stack`."""
    takes = inspect.signature(epoch_iterator.data_adapter.get_jax_iterator).parameters
    return "super_batch" in takes and epoch_iterator.steps_per_execution > 1


def batches_in_stack(stack: Any) -> list[Any]:
    """With only their shapes. Batches that could not be stacked come as a list."""
    if type(stack).__name__ == "PartialBatchList":
        return list(stack)
    leaves = [each for each in keras.tree.flatten(stack) if each is not None]
    return [[SimpleNamespace(shape=each.shape[1:]) for each in leaves]] * len(leaves[0])


def as_jax_state(state: Any) -> dict[str, Any]:
    """What `fit` keeps on the model after a step, which has used up the earlier arrays."""
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    return dict(zip((f"{kind}_variables" for kind in kinds), state, strict=True))
