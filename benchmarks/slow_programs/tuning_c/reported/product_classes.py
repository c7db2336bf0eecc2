"""A small classifier trains slowly in batches of 16, and more so under the progress bar.

After https://github.com/keras-team/keras/issues/102, with its batch size. The table, the network
and the other sizes are ours. The bar is the smaller part of what each step costs.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
counts = np.random.poisson(1.0, (20_000, 93)).astype("float32")
classes = (counts[:, :9] + np.random.randn(len(counts), 9)).argmax(axis=1)

model = keras.Sequential(
    [
        keras.Input((93,)),
        layers.Dense(32),
        layers.PReLU(),
        layers.BatchNormalization(),
        layers.Dense(9, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(counts, classes, batch_size=16, epochs=6, validation_split=0.05, verbose=1)
