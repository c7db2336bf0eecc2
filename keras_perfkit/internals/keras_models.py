"""The layers, weights, metrics and optimizer of a model."""

from typing import Any

import keras

from keras_perfkit.internals.lookup import private, private_module

_MASKING = "keras.src.backend.common.masking"


def is_stock(code: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own."""
    return str(getattr(code, "__module__", "")).startswith("keras.src.")


def mask_of(tensor: Any) -> Any:
    return private(private_module(_MASKING), "get_keras_mask")(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    private(private_module(_MASKING), "set_keras_mask")(tensor, mask)


def has_mask(tensor: Any) -> bool:
    return mask_of(tensor) is not None


def all_layers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """`layer`, then the layers in it."""
    return list(private(layer, "_flatten_layers")(recursive=recursive))


def takes_training(layer: keras.Layer) -> bool:
    """Whether Keras tells its `call` the mode."""
    return bool(private(layer, "_call_has_training_arg"))


def calls_a_saved_model(layer: keras.Layer) -> bool:
    """Then no class gives its ops away."""
    return type(layer).__name__ in ("TFSMLayer", "KerasLayer")


def symbolic_graph(model: keras.Layer) -> Any:
    """The Functional model that says how `model` is wired, or None if Keras has none."""
    if isinstance(model, keras.Sequential):
        return private(model, "_functional")
    return model if isinstance(model, keras.Function) else None


def graph_nodes(graph: Any) -> list[Any]:
    """Each call in a Functional model, after those that feed it.

    A node has `operation`, `arguments` (with `args` and `kwargs`), `input_tensors` and `outputs`.
    """
    by_depth = private(graph, "_nodes_by_depth")
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if not node.is_input]


def producer_of(tensor: keras.KerasTensor) -> Any:
    """The layer or op that made a symbolic tensor."""
    return private(tensor, "_keras_history").operation


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The weights, random seeds and RNN states of `layer`, without those of the layers in it."""
    seeds = [generator.state for generator in private(layer, "_seed_generators")]
    states = layer.states if isinstance(layer, keras.layers.RNN) else None
    return [
        *private(layer, "_trainable_variables"),
        *private(layer, "_non_trainable_variables"),
        *seeds,
        *keras.tree.flatten(states or ()),
    ]


# Where a layer and a variable keep it.
TRAINABLE_FLAG = "_trainable"


def compiled_metrics(model: keras.Model) -> Any:
    """The one metric object that holds all those given to `compile`, or None."""
    return private(model, "_compile_metrics")


def compiled_loss(model: keras.Model) -> Any:
    """The one loss object that holds all those given to `compile`, or None."""
    return getattr(model, "_compile_loss", None)


def trainer_class() -> Any:
    """The base of `keras.Model` that defines `compile`. Its name differs between versions."""
    return next(each for each in keras.Model.__mro__ if "compile" in vars(each))


def has_only_stock_metrics(model: keras.Model) -> bool:
    """Whether no code of the user's computes any that `compile` was given."""
    metrics = compiled_metrics(model)
    given = [private(metrics, "_user_metrics"), private(metrics, "_user_weighted_metrics")]
    parts = [
        part for each in keras.tree.flatten(given) for part in (each, getattr(each, "_fn", None))
    ]
    return all(part is None or isinstance(part, str) or is_stock(part) for part in parts)


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    """The means of each output's loss. Empty with one output, and until the loss is built."""
    loss = private(model, "_compile_loss") if model.compiled else None
    return [] if loss is None else list(loss.metrics)


def samples_in_loss(model: keras.Model) -> int:
    """Those of this process that the epoch's loss has averaged. Asks no other worker."""
    tracker = private(model, "_loss_tracker")
    return sum(map(int, model.distribute_strategy.experimental_local_results(tracker.count.value)))


def latest_compile(model: keras.Model | None) -> Any:
    """A record that each call of Keras's `compile` makes anew. None before the first."""
    return getattr(model, "_compile_config", None)


def compile_arguments(model: keras.Model) -> dict[str, Any] | None:
    """The objects that were given to `compile`. None if a custom `compile` kept them itself."""
    config = latest_compile(model)
    return None if config is None else dict(config.config)


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """The schedule, function or variable that the learning rate comes from."""
    return private(optimizer, "_learning_rate")


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Also those in attributes of the user's own."""
    return [each for each in vars(model).values() if isinstance(each, keras.Optimizer)]


def slot_of(optimizer: keras.Optimizer, name: str, variable: Any) -> Any:
    """The backend's variable that the list `name` of an optimizer has for one of the model."""
    return private(optimizer, name)[private(optimizer, "_get_variable_index")(variable)].value


def loss_wrapper() -> Any:
    """The base of the losses that call a function, which is their `fn`."""
    return private(private_module("keras.src.losses.losses"), "LossFunctionWrapper")


def keras_internal_ops() -> Any:
    """Where Keras's own code looks up `keras.ops`."""
    return private_module("keras.src.ops")


def runs_under_a_strategy(model: keras.Model) -> bool:
    import tensorflow as tf

    is_its_own = model.distribute_strategy is not tf.distribute.get_strategy()
    return bool(is_its_own or tf.distribute.has_strategy())


def own_settings(owner: Any) -> dict[str, Any]:
    """With the defaults that a user's class gives."""
    attributes: dict[str, Any] = {}
    for holder in (*(cls for cls in type(owner).__mro__[-2::-1] if not is_stock(cls)), owner):
        attributes.update(vars(holder))
    return {name: value for name, value in attributes.items() if _is_setting(name, value)}


def _is_setting(name: str, value: Any) -> bool:
    is_public = name != "built" and not name.startswith(("_", "stop_"))
    return isinstance(value, int | float | str) and (is_public or name == TRAINABLE_FLAG)
