"""A forecast is slow, because it calls `predict` for each point and feeds the point back.

After https://github.com/keras-team/keras/issues/11006, with its window of 49 and its ten LSTM
units. The series, and a short `fit` on the latest readings before each forecast, are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
PAST, AHEAD = 49, 12
series = (np.sin(np.arange(2000) / 8) + np.random.normal(0, 0.3, 2000)).astype("float32")
windows = np.lib.stride_tricks.sliding_window_view(series, PAST + 1)[..., None]

model = keras.Sequential(
    [keras.Input((PAST, 1)), layers.LSTM(10), layers.Dropout(0.2), layers.Dense(1)]
)
model.compile("adam", "mse")
for day in range(14):
    latest = windows[day * 32 : (day + 1) * 32].copy()
    model.fit(latest[:, :-1], latest[:, -1], verbose=0)
    window = latest[-1:, 1:]
    for _ in range(AHEAD):
        point = model.predict(window, verbose=0)
        window = np.concatenate([window[:, 1:], point[:, None]], axis=1)
