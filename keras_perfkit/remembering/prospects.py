"""Whether a model may have a frozen part, told from its layers before anything is traced."""

import keras

from keras_perfkit.internals.keras_models import all_layers, is_stock, takes_training
from keras_perfkit.layer_graph.graph import LayerGraph, Value, is_patched, shows_its_wiring
from keras_perfkit.remembering.layer_calls import has_frozen_work

# Where one of these neither draws nor updates in training, it computes the same in inference.
# That is not so of all of Keras's layers: `AutoContrast`, for one, acts only in training.
_ALIKE_IN_BOTH_MODES = (
    keras.layers.BatchNormalization,
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.EinsumDense,
    keras.layers.MultiHeadAttention,
    keras.layers.SpatialDropout2D,
)


def has_frozen_kernels(model: keras.Model) -> bool:
    """A subclassed layer may make its parts only when it is first called."""
    layers = all_layers(model)
    if any(not each.trainable and not each.built for each in layers):
        return True
    return has_frozen_work(model)


def may_have_a_frozen_part(model: keras.Model, mode: str) -> bool:
    if not (shows_its_wiring(model) and model.built and is_stock(getattr(model, f"{mode}_step"))):
        return True
    changing: set[Value] = set()
    for call in LayerGraph(model).calls:
        layer = call.operation
        is_layer = isinstance(layer, keras.Layer)
        is_training = mode == "train" and call.training is not False
        draws = is_training and is_stock(type(layer)) and type(layer).__name__.startswith("Random")
        is_fed_changes = not changing.isdisjoint(call.inputs)
        # Inside a layer of the user's own, some inputs may go their own way.
        has_a_fixed_input = not changing.issuperset(call.inputs)
        if is_layer and not draws and has_frozen_work(layer) and has_a_fixed_input:
            return True
        if draws or is_fed_changes or (is_layer and layer.trainable_weights):
            changing.update(call.outputs)
    return False


def modes_differ_only_in_draws_and_updates(model: keras.Model) -> bool:
    methods = (model.train_step, model.test_step, model.compute_loss, model.compute_metrics)
    return all(map(is_stock, methods)) and all(map(_is_alike_in_both_modes, all_layers(model)))


def _is_alike_in_both_modes(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Model):
        return shows_its_wiring(layer)
    is_known = type(layer) in _ALIKE_IN_BOTH_MODES or not takes_training(layer)
    return is_known and is_stock(type(layer).__call__) and not is_patched(layer)
