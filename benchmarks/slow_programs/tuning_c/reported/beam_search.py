"""A speech model decodes each training batch by beam search, only to report its error rate.

After https://github.com/mozilla/DeepSpeech/issues/187. Keras, the rate of wrong letters in place of
wrong words, the network and the sizes are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
LETTERS, LENGTH, FRAMES = 28, 12, 48
texts = np.random.randint(1, LETTERS + 1, (400, LENGTH)).astype("int32")
sounds = np.random.randn(LETTERS + 1, 26)[texts].repeat(FRAMES // LENGTH, axis=1)
sounds = (sounds + 2 * np.random.randn(*sounds.shape)).astype("float32")


def letter_error_rate(wanted, logits):
    # The decoder wants time first and the blank last. The loss has the blank first.
    logits = tf.roll(tf.transpose(logits, (1, 0, 2)), -1, axis=2)
    lengths = tf.fill(tf.shape(wanted)[:1], FRAMES)
    (best,), _ = tf.nn.ctc_beam_search_decoder(logits, lengths, beam_width=100)
    best = best.with_values(best.values + 1)
    rates = tf.edit_distance(best, tf.sparse.from_dense(tf.cast(wanted, tf.int64)))
    return tf.reshape(rates, (-1,))


model = keras.Sequential(
    [
        keras.Input((FRAMES, 26)),
        layers.Conv1D(96, 5, padding="same", activation="relu"),
        layers.Dense(96, activation="relu"),
        layers.Dense(LETTERS + 1),
    ]
)
model.compile("adam", keras.losses.CTC(), metrics=[letter_error_rate])
model.fit(sounds, texts, batch_size=16, epochs=4)
