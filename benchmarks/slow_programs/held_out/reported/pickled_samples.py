"""A small network waits for a hard disk, from which each sample is unpickled on its own.

After https://github.com/keras-team/keras/issues/13582, with its eight workers. The wait that
stands for the disk's seek, the samples, the smaller batches and the network are ours.
"""

import pickle
import tempfile
import threading
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
SAMPLES, BATCH, SEEK_SECONDS = 1536, 32, 0.003
# A disk has one arm, however many threads read from it.
disk_arm = threading.Lock()


def read(path):
    with disk_arm:
        time.sleep(SEEK_SECONDS)
        return pickle.loads(path.read_bytes())


class Samples(keras.utils.PyDataset):
    def __init__(self, paths):
        super().__init__(workers=8, max_queue_size=10)
        self.paths = paths

    def __len__(self):
        return len(self.paths) // BATCH

    def __getitem__(self, index):
        samples = map(read, self.paths[index * BATCH : (index + 1) * BATCH])
        tracks, labels = zip(*samples, strict=True)
        return np.array(tracks), np.array(labels)


model = keras.Sequential(
    [
        keras.Input((64, 48)),
        layers.Conv1D(64, 5, activation="relu"),
        layers.Conv1D(64, 3, strides=2, activation="relu"),
        layers.GlobalAveragePooling1D(),
        layers.Dense(8, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
with tempfile.TemporaryDirectory() as folder:
    paths = [Path(folder, f"{number}.pickle") for number in range(SAMPLES)]
    for path in paths:
        track = np.random.randn(64, 48).astype("float32")
        path.write_bytes(pickle.dumps((track, track[:, :8].mean(axis=0).argmax())))
    model.fit(Samples(paths), epochs=3)
