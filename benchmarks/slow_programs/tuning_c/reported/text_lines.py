"""A generator that parses lines of text, number by number, gives few examples a second.

After https://github.com/keras-team/keras/issues/3572, with its 784 columns, its two layers of 512
and its batches of 50. The generator's code and the data are ours.
"""

import itertools
import tempfile

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
ROWS, BATCH_SIZE = 4000, 50


def batches(path):
    while True:
        with open(path) as file:
            while lines := list(itertools.islice(file, BATCH_SIZE)):
                rows = np.array([[np.float32(cell) for cell in line.split(",")] for line in lines])
                yield rows[:, 1:] / 255, keras.utils.to_categorical(rows[:, 0], 10)


model = keras.Sequential([keras.Input((784,))])
for _ in range(2):
    model.add(layers.Dense(512, activation="relu"))
    model.add(layers.Dropout(0.2))
model.add(layers.Dense(10, activation="softmax"))
model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
with tempfile.TemporaryDirectory() as folder:
    table = np.random.randint(256, size=(ROWS, 785))
    table[:, 0] = table[:, 1:11].argmax(axis=1)
    np.savetxt(f"{folder}/digits.txt", table, fmt="%d", delimiter=",")
    model.fit(batches(f"{folder}/digits.txt"), steps_per_epoch=ROWS // BATCH_SIZE, epochs=5)
