"""Adam rewrites the whole of each embedding table, though a batch touches only a few rows.

After https://github.com/keras-team/keras/issues/19992. The task of predicting clicks, the network
and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
SIZES = {"visitor": 300_000, "advert": 120_000, "site": 40_000}
views = {name: np.random.zipf(1.2, 15_360) % size for name, size in SIZES.items()}
clicks = (np.random.rand(15_360) < 0.1 + 0.5 * (views["advert"] % 3 == 0)).astype("float32")

inputs = {name: keras.Input((), dtype="int64", name=name) for name in SIZES}
x = layers.concatenate([layers.Embedding(SIZES[name], 24)(inputs[name]) for name in SIZES])
x = layers.Dense(64, activation="relu")(x)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(views, clicks, batch_size=256, epochs=3)
