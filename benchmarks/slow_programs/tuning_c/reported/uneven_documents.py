"""A step under a plain `tf.function` is traced again for each length of document.

After https://github.com/tensorflow/tensorflow/issues/38002, with its one document to a batch and
its convolutions. An eager `fit` around the step in place of their loop, the random excerpts and
the sizes are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
documents = np.random.randn(20, 800, 32).astype("float32")
tags = documents[..., :3].argmax(axis=2)


class Tagger(keras.Sequential):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


def excerpts():
    while True:
        for document, its_tags in zip(documents, tags, strict=True):
            length = np.random.randint(100, len(document))
            yield document[None, :length], its_tags[None, :length]


model = Tagger(
    [
        keras.Input((None, 32)),
        layers.Conv1D(100, 5, padding="same", activation="relu"),
        layers.Conv1D(3, 5, padding="same", activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=True)
model.fit(excerpts(), steps_per_epoch=len(documents), epochs=3)
