"""A multitask network spends longer on saving its checkpoints than on learning.

After https://github.com/deepchem/deepchem/issues/458, with its checkpoint after each epoch. Keras,
the fingerprints, the network with a head for each assay and the sizes are ours.
"""

import tempfile

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
ASSAYS = 12
fingerprints = (np.random.rand(256, 1024) < 0.1).astype("float32")
is_active = (fingerprints @ np.random.randn(1024, ASSAYS) > 0).astype("float32")

inputs = keras.Input((1024,))
shared = layers.Dropout(0.25)(layers.Dense(256, activation="relu")(inputs))
heads = [layers.Dense(1, activation="sigmoid")(shared) for _ in range(ASSAYS)]
model = keras.Model(inputs, layers.concatenate(heads))
model.compile("adam", "binary_crossentropy")
with tempfile.TemporaryDirectory() as folder:
    checkpoint = keras.callbacks.ModelCheckpoint(f"{folder}/latest.keras")
    model.fit(fingerprints, is_active, batch_size=128, epochs=85, callbacks=[checkpoint])
