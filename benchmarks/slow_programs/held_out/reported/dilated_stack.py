"""Dilated convolutions over long signals take up nearly all of each step.

After https://github.com/tensorflow/tensorflow/issues/37883, which is about the layers alone on a
GPU. The stack, the task of denoising and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
LENGTH = 4096
pitches = np.random.uniform(0.01, 0.2, (144, 1, 1))
clean = np.sin(pitches * np.arange(LENGTH)[:, None]).astype("float32")
noisy = clean + np.random.normal(0, 0.5, clean.shape).astype("float32")

inputs = keras.Input((LENGTH, 1))
x = layers.Conv1D(48, 1)(inputs)
for rate in (2, 4, 8, 16, 32):
    x = x + layers.Conv1D(48, 3, dilation_rate=rate, padding="causal", activation="tanh")(x)
model = keras.Model(inputs, layers.Conv1D(1, 1)(x))
model.compile("adam", "mse")
model.fit(noisy, clean, batch_size=8, epochs=5)
