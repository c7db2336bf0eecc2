"""A locally connected layer puts a slice for each position into the graph, which is slow to build.

After https://github.com/tensorflow/tensorflow/issues/53104. Keras 3 has no such layer, so its code
is ours, as are the network, the pictures and the short run.
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(1)
SIDE, WINDOW, FILTERS = 34, 3, 4
PLACES = SIDE - WINDOW + 1


class LocallyConnected(layers.Layer):
    def build(self, shape):
        self.kernels = self.add_weight((PLACES**2, WINDOW**2 * shape[-1], FILTERS), "random_normal")

    def compute_output_shape(self, shape):
        return shape[0], PLACES**2, FILTERS

    def call(self, pictures):
        size = self.kernels.shape[1]
        windows = [
            ops.reshape(pictures[:, top : top + WINDOW, left : left + WINDOW], (-1, size))
            for top, left in np.ndindex(PLACES, PLACES)
        ]
        return ops.relu(ops.einsum("pbi,pif->bpf", ops.stack(windows), self.kernels))


pictures = np.random.randn(640, SIDE, SIDE, 1).astype("float32")
labels = pictures[:, 10:15, :, 0].mean(axis=2).argmax(axis=1)
model = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 1)),
        LocallyConnected(),
        layers.Flatten(),
        layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(pictures, labels, batch_size=32, epochs=4, validation_split=0.1)
