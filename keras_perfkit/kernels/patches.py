"""A filter's gradient as matrix products, over as many samples at a time as stay in the cache."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

# Of the patches that are gathered at a time, and of one sample's if they are to fit at all.
_NUMBERS_AT_A_TIME, _MOST_NUMBERS_OF_A_SAMPLE = 2**20, 2**22
# Gathering copies one pixel at a time, which is slow for a short one.
_FEWEST_CHANNELS = 16
# One part is gathered while another is multiplied.
_PARTS_AT_ONCE = 2


def suits_patches(filter: tuple[int, ...], outputs: tuple[int, ...]) -> bool:
    numbers = math.prod((*outputs[1:3], *filter[:3]))
    return filter[2] >= _FEWEST_CHANNELS and numbers <= _MOST_NUMBERS_OF_A_SAMPLE


def filter_gradient(
    images: Any, slopes: Any, filter: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    """The sizes of `images` and `slopes` must be known, but for the batch's. They tell the padding."""
    channels, width = filter[2], math.prod(filter[:3])
    places = _places(images.shape[1:3], slopes.shape[1:3], filter[:2], strides[1:3])
    samples = max(_NUMBERS_AT_A_TIME // (places.size * channels), 1)
    zeros = int(places.min() < 0)
    firsts = zeros + math.prod(images.shape[1:3]) * np.arange(samples)[:, None]
    indices = tf.constant(np.where(places < 0, 0, firsts + places), tf.int32)

    def add_part(start: Any, total: Any) -> tuple[Any, Any]:
        part = slice(start, start + samples)
        own = images[part]
        pixels = tf.reshape(own, [-1, channels])
        pixels = tf.concat([tf.zeros([1, channels]), pixels], 0) if zeros else pixels
        patches = tf.reshape(tf.gather(pixels, indices[: tf.shape(own)[0]]), [-1, width])
        rows = tf.reshape(slopes[part], [-1, filter[3]])
        return part.stop, total + tf.matmul(patches, rows, transpose_a=True)

    count, first = tf.shape(images)[0], (0, tf.zeros([width, filter[3]]))
    _, total = tf.while_loop(
        lambda start, _: start < count, add_part, first, parallel_iterations=_PARTS_AT_ONCE
    )
    return tf.reshape(total, filter)


def _places(*by_axis: Any) -> Any:
    """The pixel that each tap reads for each output of one sample, or -1 for the padding."""
    lines = []
    for side, outputs, taps, stride in zip(*by_axis, strict=True):
        margin = max((outputs - 1) * stride + taps - side, 0) // 2
        line = stride * np.arange(outputs)[:, None] + np.arange(taps) - margin
        lines.append(np.where(line < side, line, -1))
    rows, columns = lines[0][:, None, :, None], lines[1][None, :, None, :]
    return np.where((rows < 0) | (columns < 0), -1, rows * by_axis[0][1] + columns).ravel()
