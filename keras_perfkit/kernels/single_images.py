"""Keeps a batch of one image from oneDNN's reference code, which is some 300 times too slow.

For such a batch TensorFlow leaves a 2D filter in its own layout. Since 2.22, none of oneDNN's fast
kernels takes that. A 3D filter is reordered whatever the batch.
"""

import functools
import inspect
from typing import Any

import tensorflow as tf

from keras_perfkit.engine.following import innermost_run
from keras_perfkit.engine.session import Session
from keras_perfkit.internals.tf_kernels import generated_ops, is_for_another_runtime
from keras_perfkit.internals.tf_runtime import onednn_is_on, onednn_is_slow_on_one_image
from keras_perfkit.kernels.kernel import is_float32, is_traced_for_xla
from keras_perfkit.kernels.workload import Workload
from keras_perfkit.system.gpus import visible_gpus


def guard_single_images(session: Session) -> None:
    """Where oneDNN is on and has the fault."""
    if onednn_is_on() and onednn_is_slow_on_one_image():
        ops = generated_ops("nn")
        with_a_depth = functools.partial(_with_a_depth, inspect.signature(ops.conv2d))
        session.wrap(ops, "conv2d", with_a_depth)


def is_guarded() -> bool:
    return hasattr(generated_ops("nn").conv2d, "__wrapped__")


def has_plain_options(options: dict[str, Any]) -> bool:
    """Channels last, no dilation, strides within an image only, and a named padding."""
    has_channels_last = tf.compat.as_str(options["data_format"]) == "NHWC"
    is_dense = max(options.get("dilations", [1])) == 1 and list(options["strides"])[::3] == [1, 1]
    return has_channels_last and is_dense and tf.compat.as_str(options["padding"]) != "EXPLICIT"


def _with_a_depth(signature: inspect.Signature, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    images = given["input"]
    if not (is_float32(images) and images.shape.rank == 4 and may_be_single(images.shape[0])):
        return own(*args, **kwargs)
    filter = given["filter"] = tf.convert_to_tensor(given["filter"], dtype_hint=tf.float32)
    if not (_fit_together(images, filter, given) and has_plain_options(given)):
        return own(**given)
    if filter.shape[:2] == (1, 1) and max(given["strides"]) == 1:
        pixels = tf.reshape(images, [-1, filter.shape[2]])
        product = pixels @ tf.reshape(filter, filter.shape[2:])
        return tf.reshape(product, [*_sizes(images, 0, 1, 2), filter.shape[3]])
    volumes = tf.raw_ops.Conv3D(
        input=tf.expand_dims(images, 1),
        filter=tf.expand_dims(filter, 0),
        strides=[1, *given["strides"]],
        padding=given["padding"],
    )
    # Not a squeeze, since oneDNN gives an empty batch the shape of its input.
    return tf.reshape(volumes, _sizes(volumes, 0, 2, 3, 4))


def _sizes(tensor: Any, *axes: int) -> list[Any]:
    return [tensor.shape[axis] or tf.shape(tensor)[axis] for axis in axes]


def may_be_single(rows: int | None) -> bool:
    """An epoch's last batch may be so too, but then costs only as much as a few steps."""
    run = innermost_run()
    if rows is None and run and run.mode != "predict":
        rows = run.shared(Workload).known_rows
    if rows not in (None, 1) or visible_gpus():
        return False
    return tf.executing_eagerly() or not (is_traced_for_xla() or is_for_another_runtime())


def _fit_together(images: Any, filter: Any, options: dict[str, Any]) -> bool:
    """Groups are left to the 2D op, and so are mistakes, which it words as Keras's users know."""
    if not (is_float32(filter) and filter.shape.rank == 4 and filter.shape.is_fully_defined()):
        return False
    sides = zip(images.shape[1:3], filter.shape[:2], strict=True)
    is_too_small = any(side is not None and side < taps for side, taps in sides)
    is_padded = tf.compat.as_str(options["padding"]) == "SAME"
    return images.shape[3] == filter.shape[2] and (is_padded or not is_too_small)
