"""The first layers of a VGG network label each pixel of a large picture, and are slow at it.

After https://github.com/keras-team/keras/issues/798, which is about a GPU, with its three
convolutions, Adagrad and one picture to a batch. The pictures and their smaller size are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
CLASSES = 21
scans = np.random.rand(12, 256, 192, 1).astype("float32")
labels = (scans[..., 0] * (CLASSES - 1)).round().astype("int32")

model = keras.Sequential(
    [
        keras.Input(scans.shape[1:]),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.Conv2D(CLASSES, 3, padding="same", activation="relu"),
        layers.Softmax(),
    ]
)
model.compile("adagrad", "sparse_categorical_crossentropy")
model.fit(scans, labels, batch_size=1, epochs=3)
