"""Which stages cost more than to look their results up, and what those take to hold."""

import re
from typing import Any

import tensorflow as tf

from keras_perfkit.data.stages import Stage
from keras_perfkit.data.table_rows import BYTES_OF_AN_EMPTY_STRING

_COSTLY = re.compile(
    r"Decode(?!Raw)|Resize|CropAndResize|ScaleAndTranslate|ImageProjective|Parse(?!Tensor)|FFT|"
    r"Conv\dD|Regex|String(Split|NGrams|ToHash)|LookupTableFind|Tokenize|Wordpiece|Sentencepiece|"
    r"SparseCross|Bucketize|Spectrogram|Mfcc"
)


def is_costly(stage: Stage) -> bool:
    return any(map(_COSTLY.search, stage.ops))


def bytes_of(tensor: Any) -> Any:
    """As a tensor, so that a graph can count too."""
    if tensor.dtype == tf.string:
        return tf.reduce_sum(
            tf.cast(tf.strings.length(tensor), tf.int64) + BYTES_OF_AN_EMPTY_STRING
        )
    return tf.size(tensor, tf.int64) * tensor.dtype.size
