"""Parsing records one at a time is far slower than parsing a batch of them.

After https://github.com/tensorflow/tensorflow/issues/390, with its batches of 128. Keras, the
records with many named fields, and the network are ours.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
NAMES = [f"assay_{index}" for index in range(120)]
FIELDS = {name: tf.io.VarLenFeature(tf.float32) for name in NAMES}


def record(values):
    example = tf.train.Example()
    for name, value in zip(NAMES, values, strict=True):
        example.features.feature[name].float_list.value.append(value)
    return example.SerializeToString()


def parsed(serialized):
    fields = tf.io.parse_single_example(serialized, FIELDS)
    values = tf.stack([tf.reduce_sum(fields[name].values) for name in NAMES])
    return values[1:], values[0]


model = keras.Sequential(
    [keras.Input((len(NAMES) - 1,)), layers.Dense(64, activation="relu"), layers.Dense(1)]
)
model.compile("adam", "mse")
with tempfile.TemporaryDirectory() as folder:
    with tf.io.TFRecordWriter(f"{folder}/assays.tfrecord") as writer:
        for values in np.random.randn(6400, len(NAMES)):
            writer.write(record(values))
    train = tf.data.TFRecordDataset(f"{folder}/assays.tfrecord").map(parsed)
    model.fit(train.batch(128).prefetch(tf.data.AUTOTUNE), epochs=7)
