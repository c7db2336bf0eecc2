"""Records come from a stream that is slow to open, and each new iterator opens it again.

After https://github.com/tensorflow/tensorflow/pull/67677, which is about the first epoch. The wait
that stands for a remote stream, the many short epochs and the network are ours.
"""

import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
features = np.random.randn(15_360, 64).astype("float32")
labels = (features[:, :4] + np.random.randn(len(features), 4)).argmax(axis=1)


def connect(offset):
    time.sleep(1.2)
    return offset


def records(offset):
    opened = tf.numpy_function(connect, [offset], tf.int64)
    return tf.data.Dataset.from_tensor_slices((features, labels)).skip(tf.reshape(opened, ()))


model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Dense(256, activation="relu"),
        layers.Dense(128, activation="relu"),
        layers.Dense(4, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
train = tf.data.Dataset.range(1).flat_map(records).batch(128).prefetch(tf.data.AUTOTUNE)
model.fit(train, epochs=7)
