"""A stateful LSTM leaves the machine idle, as each reset of its state needs a call of its own.

After https://github.com/keras-team/keras/issues/11316, which is about predicting on a GPU. One
`fit` for each short series, the network and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
PIECES, LENGTH = 4, 10
walks = np.random.normal(0, 0.3, (135, PIECES * LENGTH + 1)).cumsum(axis=1).astype("float32")

memory = layers.LSTM(16, stateful=True, return_sequences=True)
model = keras.Sequential([keras.Input((LENGTH, 1), batch_size=1), memory, layers.Dense(1)])
model.compile("adam", "mse")
for walk in walks:
    past, following = walk[:-1].reshape(PIECES, LENGTH, 1), walk[1:].reshape(PIECES, LENGTH, 1)
    model.fit(past, following, batch_size=1, shuffle=False, verbose=0)
    memory.reset_state()
