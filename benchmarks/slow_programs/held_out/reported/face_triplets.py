"""A generator of triplets opens a compressed file of arrays for each face that it draws.

After https://github.com/krasserm/face-recognition/issues/13, with its faces that were prepared and
saved as npz files. One file for each person, the network and the sizes are ours.
"""

import tempfile

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(1)
PEOPLE, SHOTS, SIDE = 24, 12, 64


def face(folder, person):
    with np.load(f"{folder}/{person}.npz") as album:
        return album["faces"][np.random.randint(SHOTS)]


def triplets(folder):
    while True:
        pairs = [np.random.choice(PEOPLE, 2, replace=False) for _ in range(16)]
        faces = [[face(folder, person) for person in (one, one, other)] for one, other in pairs]
        yield np.array(faces), np.zeros(len(faces), "float32")


def triplet_loss(unused, codes):
    gaps = ops.sum(ops.square(codes[:, :1] - codes[:, 1:]), axis=-1)
    return ops.relu(gaps[:, 0] - gaps[:, 1] + 0.2)


encoder = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 3)),
        layers.Conv2D(16, 5, strides=4, activation="relu"),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dense(32),
        layers.UnitNormalization(),
    ]
)
inputs = keras.Input((3, SIDE, SIDE, 3))
model = keras.Model(inputs, ops.stack([encoder(inputs[:, at]) for at in range(3)], axis=1))
model.compile("adam", triplet_loss)
with tempfile.TemporaryDirectory() as folder:
    for person in range(PEOPLE):
        shots = np.random.rand(SIDE, SIDE, 3) + np.random.rand(SHOTS, SIDE, SIDE, 3)
        np.savez_compressed(f"{folder}/{person}.npz", faces=(shots / 2).astype("float32"))
    model.fit(triplets(folder), steps_per_epoch=24, epochs=3)
