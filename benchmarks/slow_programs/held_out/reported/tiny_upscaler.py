"""A tiny network learns from one short sample at a time, and its generator is not to blame.

After https://github.com/keras-team/keras/issues/13549, with its five columns, its convolutions of
width one and its three softmaxes. The samples, one to a step, and the narrower layers are ours.
"""

import itertools

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(1)
neighbours = np.random.randn(2400, 1, 9, 5).astype("float32")
levels = np.clip(neighbours[..., :3].sum(axis=2) * 4 + 16, 0, 31).astype("int32")

inputs = keras.Input((None, 5))
x = inputs
for _ in range(4):
    x = layers.Conv1D(24, 1, activation="tanh", kernel_regularizer=keras.regularizers.L2(1e-5))(x)
    x = layers.GaussianNoise(0.001)(x)
x = layers.Reshape((3, 32))(ops.sum(layers.Conv1D(96, 1)(x), axis=1))
model = keras.Model(inputs, layers.Softmax()(x))
model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
samples = (sample for sample in itertools.cycle(zip(neighbours, levels, strict=True)))
model.fit(samples, steps_per_epoch=len(levels), epochs=3, verbose=2)
