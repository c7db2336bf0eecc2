"""Faster flips and warps under Keras's image layers, which go on drawing their own numbers."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_perfkit.internals.tf_kernels import (
    feed_instead,
    generated_ops,
    gradient_order,
    shape_from,
)
from keras_perfkit.kernels import warps
from keras_perfkit.kernels.kernel import Kernel, is_float32, multiple_from, padded_to

# What each op saves on a pixel, and what compiling it costs.
_FLIP, _WARP = (1e-8, 0.15), (2.5e-8, 0.5)


class ImageOps:
    """Gives what an op would, or None.

    Args:
        rows: Of a full batch. A shorter one is padded, so that XLA compiles once.
        pays: Takes the seconds saved on each image, and the cost.
    """

    def __init__(self, rows: int, pays: Callable[[float, float], bool]) -> None:
        self._rows, self._pays = rows, pays

    def select(self, condition: Any, t: Any, e: Any) -> Any:
        """A flip picks between each image and its reverse."""
        if not (tf.is_symbolic_tensor(t) and t.op.type == "ReverseV2" and t.op.inputs[0] is e):
            return None
        axes = tf.get_static_value(t.op.inputs[1])
        if axes is None or axes.size != 1 or axes.item() % 4 == 0 or not self._suits(e, *_FLIP):
            return None
        if not tf.is_tensor(condition) or condition.shape[-3:] != [1, 1, 1]:
            return None
        picks = tf.broadcast_to(tf.reshape(condition, [-1]), tf.shape(e)[:1])[:, None, None, None]
        return self._on_full_batches(warps.flipped, [e, picks], int(axes.item()))

    def warp(
        self,
        images: Any,
        transforms: Any,
        output_shape: Any,
        fill_value: Any,
        interpolation: Any,
        fill_mode: Any = "CONSTANT",
    ) -> Any:
        """Not where a pixel jumps with its place, since rounding could then pick another."""
        interpolation, fill_mode = map(tf.compat.as_str, (interpolation, fill_mode))
        if interpolation != "BILINEAR" or fill_mode not in warps.FILL_MODES:
            return None
        if not self._suits(images, *_WARP) or gradient_order([transforms]):
            return None
        if shape_from(output_shape) != images.shape[1:3]:
            return None
        transforms = tf.broadcast_to(transforms, [tf.shape(images)[0], 8])
        fill_value = tf.cast(fill_value, tf.float32)
        return self._on_full_batches(warps.warped, [images, transforms], fill_value, fill_mode)

    def _suits(self, images: Any, seconds_saved: float, cost: float) -> bool:
        if not is_float32(images) or images.shape.rank != 4 or gradient_order([images]):
            return False
        if not images.shape[1:].is_fully_defined() or min(images.shape[1:3]) < 2:
            return False
        return self._pays(seconds_saved * images.shape[1] * images.shape[2], cost)

    def _on_full_batches(self, function: Any, batched: list[Any], *others: Any) -> Any:
        shape, rows = batched[0].shape, tf.shape(batched[0])[0]
        full = 1 if shape[0] == 1 else multiple_from(rows, self._rows)
        padded = [padded_to(each, full) for each in batched]
        padded[0].set_shape([None, *shape[1:]])
        outputs = function(*padded, *others)[:rows]
        outputs.set_shape(shape)
        return outputs

    def replace_in(self, ops: list[Any]) -> bool:
        """For ops that are in the present graph already. Gives whether it has replaced any."""
        has_replaced = False
        for op in ops:
            outputs = None
            if op.type == "SelectV2":
                outputs = self.select(*op.inputs)
            elif op.type == "ImageProjectiveTransformV3":
                outputs = self.warp(*op.inputs, *map(op.get_attr, ("interpolation", "fill_mode")))
            if outputs is not None:
                feed_instead(op.outputs[0], outputs)
                has_replaced = True
        return has_replaced


class AugmentationKernel(Kernel):
    def stand_in(self) -> None:
        rows = self.workload.rows

        def pays(seconds_saved: float, cost: float) -> bool:
            is_allowed = self.may_compile and not self.is_in_xla
            return is_allowed and self.pays(rows * seconds_saved, cost)

        ops = ImageOps(rows, pays)
        self.replace_op(generated_ops("math"), "select_v2", ops.select)
        self.replace(tf.raw_ops, "ImageProjectiveTransformV3", ops.warp)
