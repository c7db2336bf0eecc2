"""A progress display averages all figures so far after each batch, and so gets ever slower.

After https://github.com/bstriner/keras-tqdm/issues/29. The callback's code, with `statistics` in
place of NumPy, the network and the sizes are ours.
"""

import collections
import statistics

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
features = np.random.randn(4400, 20).astype("float32")
targets = features[:, :3].sum(axis=1) + np.random.randn(len(features))


class RunningMeans(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.figures = collections.defaultdict(list)

    def on_train_batch_end(self, batch, logs=None):
        for name, value in logs.items():
            self.figures[name].append(value)
        means = [f"{name} {statistics.mean(values):.3f}" for name, values in self.figures.items()]
        self.line = ", ".join(means)

    def on_epoch_end(self, epoch, logs=None):
        print(self.line)


model = keras.Sequential([keras.Input((20,)), layers.Dense(32, activation="relu"), layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae", "mape", "msle"])
model.fit(features, targets, batch_size=4, epochs=3, verbose=0, callbacks=[RunningMeans()])
