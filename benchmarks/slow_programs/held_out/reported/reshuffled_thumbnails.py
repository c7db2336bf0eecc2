"""Each epoch stands still until the shuffle buffer has been filled with decoded pictures.

After https://github.com/tensorflow/tensorflow/issues/47090 and its writer's
https://github.com/tensorflow/datasets/issues/3026, with their grey pictures of 50 by 50. The larger
originals, the buffer that holds them all and the network are ours.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
FILES, USES = 64, 32


def load(path, label):
    picture = tf.io.decode_png(tf.io.read_file(path), channels=1)
    picture = tf.image.random_crop(picture, (400, 400, 1))
    return tf.image.resize(picture, (50, 50), "area") / 255, label


model = keras.Sequential(
    [
        keras.Input((50, 50, 1)),
        layers.Conv2D(16, 3, strides=2, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dense(4, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
with tempfile.TemporaryDirectory() as folder:
    paths, labels = [f"{folder}/{number}.png" for number in range(FILES)], np.arange(FILES) % 4
    for path, label in zip(paths, labels, strict=True):
        pixels = np.random.randint(0, 64, (448, 448, 1)) + 40 * label
        tf.io.write_file(path, tf.io.encode_png(pixels.astype("uint8")))
    train = tf.data.Dataset.from_tensor_slices((paths, labels)).repeat(USES).map(load)
    model.fit(train.shuffle(FILES * USES).batch(64).prefetch(tf.data.AUTOTUNE), epochs=3)
