"""Reads from a running `fit` what a diagnosis must know of its validation."""

import re
from typing import Any

import keras

from keras_perfkit.auditing.step_rules import names_in
from keras_perfkit.data.stages import stages_of
from keras_perfkit.evidence.circumstances import Validation
from keras_perfkit.internals.keras_loops import KERAS_BATCH_SIZE, fit_locals_of
from keras_perfkit.internals.keras_models import (
    all_layers,
    compile_arguments,
    is_stock,
    mask_of,
    symbolic_graph,
)
from keras_perfkit.monitoring import pipelines

_METHODS_THAT_SEE_A_BATCH = ("test_step", "compute_loss", "compute_metrics")


def validation_of(model: keras.Model) -> Validation | None:
    names = fit_locals_of(model)
    if (data := names.get("val_x")) is None:
        return None
    kind, stages = pipelines.kind_of(data), stages_of(data)
    size = pipelines.last_batch_size(stages)
    if kind == "arrays":
        size = names["validation_batch_size"] or names["batch_size"] or KERAS_BATCH_SIZE
    # With `validation_steps`, other batches would be other samples.
    is_whole = not names["validation_steps"]
    can_join = kind == "arrays" or (bool(stages) and _can_be_joined(data))
    is_finite = not any(each.kind == "repeat" for each in stages)
    may_cache = bool(stages) and pipelines.would_gain_from_a_cache(stages)
    may_cache |= kind == "PyDataset" and data.num_batches is not None
    return Validation(
        data_kind=kind,
        batch_size=size,
        may_grow=is_whole and can_join and _treats_samples_alone(model),
        may_cache=is_whole and is_finite and may_cache,
        may_differ=kind != "tf.data" or any(each.calls_python for each in stages),
        has_a_costly_map=bool(pipelines.remembered_maps(stages)),
        fills_a_cache=is_whole and pipelines.loads_before_a_cache(stages),
        is_every_epoch=names["validation_freq"] == 1,
    )


def _can_be_joined(dataset: Any) -> bool:
    specs = keras.tree.flatten(dataset.element_spec)
    shapes = [each.shape for each in specs if type(each).__name__ == "TensorSpec"]
    return len(shapes) == len(specs) and all(s.rank and s[1:].is_fully_defined() for s in shapes)


def _treats_samples_alone(model: keras.Model) -> bool:
    """A loss or metric of the user's may be a figure of a whole batch, as a few of Keras's are."""
    given = compile_arguments(model) or {}
    measures = keras.tree.flatten([given.get(n) for n in ("loss", "metrics", "weighted_metrics")])
    graph = symbolic_graph(model)
    has_a_fixed_batch = graph is not None and any(each.shape[0] for each in graph.inputs)
    # The log of each is a mean over batches, in which a short one counts as a full one.
    losses, outputs = keras.tree.flatten(given.get("loss")), graph.outputs if graph else ()
    has_several_losses = max(len(losses), len(outputs)) > 1
    return (
        bool(given)
        and all(map(_is_a_mean_over_samples, measures))
        and all(is_stock(getattr(model, name)) for name in _METHODS_THAT_SEE_A_BATCH)
        and not has_a_fixed_batch
        and not has_several_losses
        and not any(map(_may_add_a_loss, all_layers(model)))
        and not _may_mask_its_outputs(model)
    )


def _may_add_a_loss(layer: keras.Layer) -> bool:
    code = getattr(type(layer).call, "__code__", None)
    adds_one = code is not None and not is_stock(layer) and "add_loss" in names_in(code)
    return adds_one or bool(getattr(layer, "activity_regularizer", None))


def _may_mask_its_outputs(model: keras.Model) -> bool:
    """A masked loss is a mean over what each batch has left, so its batches count unequally."""
    if graph := symbolic_graph(model):
        return any(mask_of(each) is not None for each in graph.outputs)
    return any(
        getattr(each, "mask_zero", False) or isinstance(each, keras.layers.Masking)
        for each in all_layers(model)
    )


def _is_a_mean_over_samples(measure: Any) -> bool:
    if measure is None:
        return True
    name = str(getattr(measure, "name", measure)).lower()
    function = getattr(measure, "_fn", None) or getattr(measure, "fn", None) or measure
    is_known = isinstance(measure, str) or (is_stock(measure) and is_stock(function))
    is_summed = getattr(measure, "reduction", None) in ("sum", "none", "mean_with_sample_weight")
    masks = getattr(measure, "_fn_kwargs", {}).get("ignore_class") is not None
    return is_known and not (is_summed or masks) and not re.search("dice|tversky|circle", name)
