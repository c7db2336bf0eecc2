"""Describes a model for the analysis of its traces: its layers' paths, kinds and FLOPs."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import keras

from keras_perfkit import backends
from keras_perfkit.internals.keras_models import all_layers, graph_nodes, symbolic_graph
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.profiling.outlining.call_scopes import scopes_of_calls
from keras_perfkit.profiling.outlining.flops import Shapes, flops_of_calls
from keras_perfkit.records.traces import LayerOutline, ModelOutline, NestedCall


def outline_of(model: keras.Model, functions: Collection[str] = ()) -> ModelOutline:
    """`functions` are the names of the `tf.function`s that ran in the trace."""
    calls, scopes = _calls_in(model), _scopes_in(model)
    layers, needs_input_gradient = [], False
    for path, layer in _named_layers(model, "", set()):
        flops = flops_of_calls(layer, calls[layer]) if _is_one_layer(layer) else None
        # Each gradient, of the weights and of the input, costs what the forward pass does.
        is_trained = bool(layer.trainable_weights) and _is_one_layer(layer)
        is_recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
        passes = is_trained + (needs_input_gradient or (is_trained and is_recurrent))
        layers.append(LayerOutline(path, tuple(scopes[layer]), type(layer).__name__, flops, passes))
        needs_input_gradient |= is_trained
    optimizers = tuple(e.name for e in vars(model).values() if isinstance(e, keras.Optimizer))
    is_regularized = any(weight.regularizer for weight in model.trainable_weights)
    has_own_loss = is_regularized or _overrides(model, "compute_loss")
    # JAX marks the ops that it differentiates, so those of a loss cannot pass for metrics.
    is_custom = _overrides(model, "train_step") or (has_own_loss and runs_on_tensorflow())
    return ModelOutline(
        name=model.name,
        layers=tuple(layers),
        optimizers=optimizers,
        has_plain_step=backends.current().ops_have_scopes and not is_custom,
        nested_calls=_nested_calls(functions),
        metric_ops=_metric_ops(functions, optimizers) if is_custom else (),
    )


def _overrides(model: keras.Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def _metric_ops(functions: Collection[str], optimizers: Collection[str]) -> tuple[str, ...]:
    if not (functions and runs_on_tensorflow()):
        return ()
    from keras_perfkit.profiling.outlining.metric_ops import metric_ops_in
    from keras_perfkit.profiling.outlining.nested_calls import definitions_of

    return metric_ops_in(definitions_of(functions), optimizers)


def _nested_calls(functions: Collection[str]) -> tuple[NestedCall, ...]:
    if not (functions and runs_on_tensorflow()):
        return ()
    from keras_perfkit.profiling.outlining.nested_calls import nested_calls_in

    return nested_calls_in(functions)


def _named_layers(
    parent: keras.Layer, prefix: str, seen: set[keras.Layer]
) -> Iterator[tuple[str, keras.Layer]]:
    for layer in all_layers(parent, recursive=False)[1:]:
        # A Sequential model also holds a Functional one, with the same layers.
        is_hidden = isinstance(layer, keras.layers.InputLayer) or layer is symbolic_graph(parent)
        if not is_hidden and layer not in seen:
            seen.add(layer)
            yield prefix + layer.name, layer
            if not _is_one_layer(layer):
                yield from _named_layers(layer, f"{prefix}{layer.name}/", seen)


def _is_one_layer(layer: keras.Layer) -> bool:
    """Whether its user thinks of it as one layer, as of an LSTM with its cell."""
    is_ready_made = type(layer).__module__.startswith(("keras.src.layers", "keras_perfkit."))
    return is_ready_made or len(all_layers(layer, recursive=False)) == 1


def _scopes_in(model: keras.Model) -> dict[keras.Layer, list[str]]:
    scopes: dict[keras.Layer, list[str]] = defaultdict(list)
    for graph in dict.fromkeys(filter(None, map(symbolic_graph, all_layers(model)))):
        name_scope = backends.current().scope_namer()
        for node in graph_nodes(graph):
            scopes[node.operation].append(name_scope(node.operation.name))
    scopes.update(scopes_of_calls(model))
    return scopes


def _calls_in(model: keras.Model) -> dict[keras.Layer, list[Shapes]]:
    """The input shapes of each call that a Functional or Sequential model shows."""
    calls: dict[keras.Layer, list[Shapes]] = defaultdict(list)

    def add(layer: keras.Layer) -> None:
        graph = symbolic_graph(layer)
        for node in graph_nodes(graph) if graph else ():
            calls[node.operation].append([tuple(each.shape) for each in node.input_tensors])
            add(node.operation)

    add(model)
    return calls
