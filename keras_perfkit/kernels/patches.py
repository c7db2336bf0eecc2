"""A filter's gradient as matrix products of patches, each the pixels that one output reads."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

# Of the patches that stay in the cache while they are multiplied: at best, and at most.
_NUMBERS_IN_A_PART, _MOST_NUMBERS = 2**20, 2**22
# Gathering copies one pixel at a time, which is slow for a short one.
_FEWEST_CHANNELS = 32
# One part is gathered while another is multiplied.
_PARTS_AT_ONCE = 2


class Patches:
    """The shapes have the channels last, and tell the padding. Their batch size is a likely one."""

    def __init__(
        self,
        images: tuple[int, ...],
        filter: tuple[int, ...],
        strides: tuple[int, ...],
        outputs: tuple[int, ...],
    ) -> None:
        self._axes = list(zip(images[1:3], filter[:2], strides[1:3], outputs[1:3], strict=True))
        self._filter, self._width = filter, math.prod(filter[:3])
        self._numbers = math.prod(outputs[1:3]) * self._width
        self.are_quick = filter[2] >= _FEWEST_CHANNELS and self._numbers <= _MOST_NUMBERS
        self.fit_at_once = images[0] * self._numbers <= _MOST_NUMBERS

    def filter_gradient(self, images: Any, slopes: Any) -> Any:
        rows = tf.reshape(slopes, [-1, self._filter[3]])
        return tf.reshape(tf.matmul(self._gather(images), rows, transpose_a=True), self._filter)

    def filter_gradient_in_parts(self, images: Any, slopes: Any) -> Any:
        samples, count = max(_NUMBERS_IN_A_PART // self._numbers, 1), tf.shape(images)[0]

        def add_part(start: Any, total: Any) -> tuple[Any, Any]:
            part = slice(start, start + samples)
            return part.stop, total + self.filter_gradient(images[part], slopes[part])

        first = (0, tf.zeros(self._filter))
        return tf.while_loop(
            lambda start, _: start < count, add_part, first, parallel_iterations=_PARTS_AT_ONCE
        )[1]

    def _gather(self, images: Any) -> Any:
        places, count = self._places(), self._axes[0][0] * self._axes[1][0]
        pixels = tf.reshape(images, [-1, count, self._filter[2]])
        if places.max() == count:
            pixels = tf.concat([pixels, tf.zeros_like(pixels[:, :1])], axis=1)
        return tf.reshape(tf.gather(pixels, places.astype("int32"), axis=1), [-1, self._width])

    def _places(self) -> Any:
        """The pixel that each tap reads for each output. The one after the last is the padding."""
        lines = []
        for side, taps, stride, outputs in self._axes:
            margin = max((outputs - 1) * stride + taps - side, 0) // 2
            line = stride * np.arange(outputs)[:, None] + np.arange(taps) - margin
            lines.append(np.where(line < side, line, -1))
        rows, columns = lines[0][:, None, :, None], lines[1][None, :, None, :]
        height, width = self._axes[0][0], self._axes[1][0]
        return np.where((rows < 0) | (columns < 0), height * width, rows * width + columns).ravel()
