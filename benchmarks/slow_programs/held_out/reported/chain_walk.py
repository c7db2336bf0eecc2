"""An agent on a chain of five states calls `predict` three times and `fit` once for each move.

After https://github.com/tensorflow/tensorflow/issues/35124, with its one-hot states and its calls
on single rows. The chain's code, the network and the number of moves are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
STATES, DISCOUNT = 5, 0.95
one_hot = np.identity(STATES)[:, None]


def move(state, goes_back):
    if goes_back:
        return 0, 2
    return min(state + 1, STATES - 1), 10 * (state == STATES - 1)


model = keras.Sequential(
    [keras.Input((STATES,)), layers.Dense(10, activation="sigmoid"), layers.Dense(2)]
)
model.compile("adam", "mse", metrics=["mae"])
state = 0
for _ in range(65):
    best = model.predict(one_hot[state], verbose=0).argmax()
    action = np.random.randint(2) if np.random.rand() < 0.3 else best
    reached, reward = move(state, goes_back=action == 1)
    worth = reward + DISCOUNT * model.predict(one_hot[reached], verbose=0).max()
    values = model.predict(one_hot[state], verbose=0)
    values[0, action] = worth
    model.fit(one_hot[state], values, verbose=0)
    state = reached
