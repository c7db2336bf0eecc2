"""Makes a stage of a pipeline again, on other inputs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_perfkit.data.stages import Stage
from keras_perfkit.engine.session import patched
from keras_perfkit.internals.tf_data import as_elements, as_tensors, dataset_from, serialized
from keras_perfkit.internals.tf_graphs import control_flow_module
from keras_perfkit.internals.tf_subgraphs import Subgraphs
from keras_perfkit.repairing.costs import bytes_of

# To learn a shuffle's seeds, TensorFlow must write out all that comes before it.
_MOST_BYTES_BEFORE_A_SHUFFLE = 64 * 2**20

# Each takes the stage's attributes, and then its new inputs.
_MAKERS: dict[str, Callable[..., Any]] = {
    "assert_cardinality": lambda a, d: d.apply(
        tf.data.experimental.assert_cardinality(a["expected_cardinality"])
    ),
    "batch": lambda a, d: d.batch(
        a["batch_size"], a["drop_remainder"], a.get("num_parallel_calls")
    ),
    "concatenate": lambda a, d, other: d.concatenate(other),
    "ignore_errors": lambda a, d: d.ignore_errors(),
    "padded_batch": lambda a, d: d.padded_batch(
        a["batch_size"], a["padded_shapes"], a["padding_values"], a["drop_remainder"]
    ),
    "prefetch": lambda a, d: d.prefetch(int(a["buffer_size"])),
    "rebatch": lambda a, d: d.rebatch(a["batch_sizes"], a["drop_remainder"]),
    "repeat": lambda a, d: d.repeat(a["count"]),
    "shard": lambda a, d: d.shard(a["num_shards"], a["index"]),
    "skip": lambda a, d: d.skip(a["count"]),
    "take": lambda a, d: d.take(a["count"]),
    "unbatch": lambda a, d: d.unbatch(),
    "zip": lambda a, *inputs: tf.data.Dataset.zip(
        tf.nest.pack_sequence_as(a["datasets"], list(inputs))
    ),
}


def can_rebuild(stage: Stage) -> bool:
    if stage.kind == "shuffle":
        return bytes_in_memory(stage) <= _MOST_BYTES_BEFORE_A_SHUFFLE
    # tf.data drops a function that does nothing, and may then fuse a shuffle with a repeat.
    is_idle = stage.function and stage.ops <= {"Placeholder", "Identity", "Const"}
    if is_idle and any(each.kind == "repeat" for each in stage.downstream()):
        return False
    return stage.kind in _MAKERS or stage.kind in ("map", "filter", "with_options")


def rebuilt(stage: Stage, inputs: list[Any]) -> Any:
    if stage.kind == "shuffle":
        return _shuffled_like(stage, *inputs)
    if stage.kind == "with_options":
        return inputs[0].with_options(stage.dataset.options())
    if stage.kind == "filter":
        return inputs[0].filter(on_elements(stage.function, inputs[0], tf.TensorSpec([], tf.bool)))
    if stage.kind == "map":
        calls = stage.attributes.get("num_parallel_calls")
        return mapped(inputs[0], stage.function, stage.dataset.element_spec, calls)
    return _MAKERS[stage.kind](stage.attributes, *inputs)


def mapped(dataset: Any, function: Any, output_spec: Any, parallel_calls: Any = None) -> Any:
    """`function` takes and gives flat tensors."""
    is_ordered = None if parallel_calls is None else True
    return dataset.map(on_elements(function, dataset, output_spec), parallel_calls, is_ordered)


def on_elements(function: Any, dataset: Any, output_spec: Any) -> Any:
    spec = dataset.element_spec

    @tf.autograph.experimental.do_not_convert
    def call(*parts: Any) -> Any:
        # tf.data unpacks a plain tuple, and nothing else.
        tensors = as_tensors(spec, parts if type(spec) is tuple else parts[0])
        return as_elements(output_spec, tf.nest.flatten(function(*tensors)))

    return call


def either(condition: Any, if_true: Any, if_false: Any) -> list[Any]:
    """As one op. Written out, the branch that is not taken would still cost each of its ops."""
    with patched(control_flow_module(), _DISABLE_LOWER_USING_SWITCH_MERGE=True):
        return list(tf.cond(condition, if_true, if_false))


def after_all_effects() -> Any:
    """For storing a result. If a check has failed, it must do so in the next pass too."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    return tf.control_dependencies([op for op in ops if op.op_def.is_stateful])


def specs_of(function: Any) -> list[Any]:
    """Of the flat tensors that a stage's function takes."""
    arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    return [tf.TensorSpec(each.shape, each.dtype) for each in arguments]


def inlined(function: Any, tensors: Sequence[Any]) -> list[Any]:
    """Calls it by copying its ops into the present graph."""
    graph = function.graph
    given = dict(zip((each.name for each in graph.inputs), tensors, strict=False))
    effects = [op.name for op in graph.get_operations() if op.op_def.is_stateful]
    return Subgraphs(graph).run(given, [each.name for each in graph.outputs], effects)


def bytes_in_memory(stage: Stage) -> int:
    """Of the tensors that it and those before it hold."""
    held: list[Any] = []
    for each in (stage, *stage.upstream()):
        held += each.attributes.get("tensors", ())
        held += each.function.captured_inputs if each.function else ()
    return sum(int(bytes_of(each)) for each in held)


def _shuffled_like(stage: Stage, dataset: Any) -> Any:
    """With the very generator of the user's shuffle, so that each pass moves both on."""
    graph = serialized(stage.dataset)
    nodes = {node.name: node for node in graph.node}
    (result,) = (node for node in graph.node if node.op == "_Retval")
    held = nodes[nodes[result.input[0]].input[4]].attr["value"].tensor
    attributes = stage.attributes
    return dataset_from(
        tf.raw_ops.ShuffleDatasetV3,
        copy.copy(stage.dataset),
        dataset,
        seed_generator=tf.io.parse_tensor(held.SerializeToString(), tf.resource),
        reshuffle_each_iteration=attributes["reshuffle_each_iteration"],
        **{name: attributes[name] for name in ("buffer_size", "seed", "seed2")},
    )
