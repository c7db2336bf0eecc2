"""A few labelled texts are learnt quickly, but each epoch is then checked on thousands.

After https://github.com/tensorflow/tensorflow/issues/48953, with its 128 and 7,600 texts and its
batches of 8. The texts and the layers of the transformer are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
LENGTH, WORDS, TOPICS = 100, 5000, 4
topics = np.random.randint(TOPICS, size=128 + 7600)
texts = np.random.randint(TOPICS, WORDS, (len(topics), LENGTH))
texts = np.where(np.random.rand(*texts.shape) < 0.05, topics[:, None], texts)

inputs = keras.Input((LENGTH,), dtype="int32")
x = layers.Embedding(WORDS, 32)(inputs)
x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
x = layers.Dense(20, activation="relu")(layers.GlobalAveragePooling1D()(x))
model = keras.Model(inputs, layers.Dense(TOPICS, activation="softmax")(x))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(
    texts[:128],
    topics[:128],
    batch_size=8,
    epochs=6,
    validation_data=(texts[128:], topics[128:]),
    validation_batch_size=64,
)
