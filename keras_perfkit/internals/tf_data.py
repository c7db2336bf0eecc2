"""The parts of a tf.data pipeline."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_perfkit.internals.lookup import of_tensorflow, private


def is_none_spec(spec: Any) -> bool:
    return type(spec).__name__ == "NoneTensorSpec"


def quick_fetcher(iterator: Any) -> Callable[[], list[Any]]:
    """Gives the flat tensors of the next element, in half the time that `next` takes."""
    import tensorflow as tf

    return functools.partial(
        tf.raw_ops.IteratorGetNext,
        iterator=private(iterator, "_iterator_resource"),
        output_types=private(iterator, "_flat_output_types"),
        output_shapes=private(iterator, "_flat_output_shapes"),
    )


class DatasetParts(NamedTuple):
    """One step of a tf.data pipeline, as it was written."""

    class_name: str
    inputs: list[Any]
    function: Any
    attributes: dict[str, Any]


def dataset_parts(dataset: Any) -> DatasetParts:
    function = next((wrapper.function for wrapper in private(dataset, "_functions")()), None)
    attributes = {name.lstrip("_"): value for name, value in vars(dataset).items()}
    inputs = private(dataset, "_inputs")()
    return DatasetParts(type(dataset).__name__.strip("_"), inputs, function, attributes)


def as_tensors(spec: Any, element: Any) -> list[Any]:
    """As a stage's traced function takes them. A ragged or sparse tensor is a single one."""
    return list(of_tensorflow("data.util.structure", "to_tensor_list")(spec, element))


def dtypes_in(spec: Any) -> list[Any]:
    """Of those tensors."""
    return list(of_tensorflow("data.util.structure", "get_flat_tensor_types")(spec))


def as_elements(spec: Any, tensors: list[Any]) -> Any:
    """The reverse. The tensors get the shapes of `spec`."""
    shapes = of_tensorflow("data.util.structure", "get_flat_tensor_shapes")(spec)
    for tensor, shape in zip(tensors, shapes, strict=True):
        tensor.set_shape(shape)
    return of_tensorflow("data.util.structure", "from_compatible_tensor_list")(spec, tensors)


def serialized(dataset: Any) -> Any:
    """Its `GraphDef`, which holds all the tensors of its sources."""
    import tensorflow as tf

    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    text = private(dataset, "_as_serialized_graph")(external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(text.numpy())


def dataset_from(op: Any, twin: Any, source: Any, **arguments: Any) -> Any:
    """Makes `twin`, the copy of a stage that leaves elements as they are, run `op` on `source`."""
    import tensorflow as tf

    inputs = {"input_dataset": private(source, "_variant_tensor")}
    variant = op(**inputs, **arguments, **private(source, "_flat_structure"))
    vars(twin)["_input_dataset"] = source
    tf.data.Dataset.__init__(twin, variant)
    return twin
