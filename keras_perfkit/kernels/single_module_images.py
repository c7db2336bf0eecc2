"""Keeps one image from oneDNN's reference code inside a SavedModel, whose ops are not traced.

A call that may be of one image goes to a copy of the function, whose convolutions are 3D ones or
matrix products.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_perfkit.engine.session import Session
from keras_perfkit.internals import tf_loaded_functions as loaded
from keras_perfkit.kernels.single_images import has_plain_options, may_be_single
from keras_perfkit.messages.notices import describe, warn

_OPTIONS = ("data_format", "dilations", "strides", "padding")


@dataclass
class _Function:
    """`rows` are those of its convolutions, with None for any that follow from its arguments."""

    rows: set[int | None]
    call_the_copy: Any = None


_functions = weakref.WeakKeyDictionary[Any, _Function]()


def guard_modules(session: Session) -> None:
    call = functools.partial(_call, loaded.loaded_classes())
    session.wrap(loaded.concrete_function_class(), loaded.FLAT_CALL, call)


def _call(classes: Any, own: Any, function: Any, /, inputs: Any, captured_inputs: Any) -> Any:
    call = None
    if isinstance(function, classes) or loaded.picks_a_saved_trace(function.graph):
        try:
            call = _call_for_one_image(function, inputs)
        except Exception as error:
            _functions[function] = _Function(set())
            warn(
                "A SavedModel could not be kept from oneDNN's slow code for one image "
                f'({describe(error)}). If it stalls, pass `skip="onednn"`.'
            )
    return call(inputs, captured_inputs) if call else own(function, inputs, captured_inputs)


def _call_for_one_image(function: Any, inputs: list[Any]) -> Any:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    # A loaded function keeps its trace, for calls of any size and for exports too.
    if loaded.picks_a_saved_trace(graph) or loaded.only_infers_shapes(graph):
        return None
    if not (known := _functions.get(function)):
        convolutions = _convolutions(loaded.Definitions(function))
        rows = {each.input_shape(0).with_rank(4)[0] for each in convolutions}
        known = _functions[function] = _Function(rows)
    given = {each.shape[0] for each in inputs if each.shape.rank} if None in known.rows else set()
    if not any(map(may_be_single, known.rows - {None} | given)):
        return None
    if not known.call_the_copy:
        definitions = loaded.Definitions(function)
        for each in _convolutions(definitions):
            each.replace_by(_in_another_form(each))
        with tf.init_scope():
            known.call_the_copy = definitions.caller()
    return known.call_the_copy


def _convolutions(definitions: loaded.Definitions) -> list[loaded.Node]:
    return list(filter(_has_a_3d_form, definitions.nodes_outside_xla("Conv2D")))


def _has_a_3d_form(node: loaded.Node) -> bool:
    images, filter = (node.input_shape(place).with_rank(4) for place in (0, 1))
    has_one_group = images[3] is not None and images[3] == filter[2]
    options = {name: node.attribute(name) for name in _OPTIONS}
    return node.attribute("T") == tf.float32 and has_one_group and has_plain_options(options)


def _in_another_form(node: loaded.Node) -> tf.Graph:
    strides, (_, *sides, channels) = node.attribute("strides"), node.input_shape(0)
    *taps, _, filters = node.input_shape(1).with_rank(4)
    with tf.Graph().as_default() as graph:
        images, filter = (tf.compat.v1.placeholder(tf.float32) for _ in range(2))
        if {*taps, *strides} == {1} and all((*sides, filters)):
            product = tf.reshape(images, [-1, channels]) @ tf.reshape(filter, [channels, filters])
            tf.reshape(product, [-1, *sides, filters])
        else:
            volumes = tf.raw_ops.Conv3D(
                input=tf.expand_dims(images, 1),
                filter=tf.expand_dims(filter, 0),
                strides=[1, *strides],
                padding=node.attribute("padding"),
            )
            tf.squeeze(volumes, 1)
    return graph
