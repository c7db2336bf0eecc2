"""An LSTM over long sequences trains slowly with `recurrent_dropout`.

After https://github.com/tensorflow/tensorflow/issues/38236, which is about a GPU, with its layers
and its optimizer. The shorter sequences, the larger batches and the targets are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
tokens = np.random.randint(1000, size=(896, 150))
targets = np.random.randn(len(tokens))

model = keras.Sequential(
    [
        keras.Input((150,), dtype="int32"),
        layers.Embedding(1000, 64),
        layers.LSTM(128, recurrent_dropout=0.1),
        layers.Dense(1),
    ]
)
model.compile("sgd", "mse")
model.fit(tokens, targets, batch_size=64, epochs=4)
