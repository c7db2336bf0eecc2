"""XLA compiles the step again for each new length of the time axis.

After https://github.com/tensorflow/tensorflow/issues/62198, which gives no code. `jit_compile` in
place of auto-clustering, the utterances, their random stretching and the network are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
BANDS, WORDS = 20, 6
words = np.random.randint(WORDS, size=96)
frames = np.random.randn(96, 200, BANDS) + np.random.randn(WORDS, BANDS)[words, None]


def stretched(utterances, labels):
    length = tf.random.uniform((), 100, 300, tf.int32)
    return tf.image.resize(utterances[..., None], (length, BANDS))[..., 0], labels


train = tf.data.Dataset.from_tensor_slices((frames.astype("float32"), words))
train = train.shuffle(96).batch(8).map(stretched).prefetch(tf.data.AUTOTUNE)
model = keras.Sequential(
    [
        keras.Input((None, BANDS)),
        layers.Dense(48, activation="gelu"),
        layers.LayerNormalization(),
        layers.Dense(48, activation="gelu"),
        layers.GlobalAveragePooling1D(),
        layers.Dense(WORDS, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
model.fit(train, epochs=3)
