"""The model idles while one thread reads large radiographs and shrinks them.

After https://github.com/BIMCV-CSUSP/BIMCV-COVID-19/issues/6. The PNG files, the network and the
sizes are ours.
"""

import tempfile

import keras
import numpy as np
from keras import layers
from PIL import Image

keras.utils.set_random_seed(1)
FILES, BATCH_SIZE = 16, 8


class Radiographs(keras.utils.PyDataset):
    def __init__(self, paths):
        super().__init__()
        self.paths, self.labels = paths, np.random.randint(2, size=len(paths))

    def __len__(self):
        return len(self.paths) // BATCH_SIZE

    def __getitem__(self, index):
        rows = slice(index * BATCH_SIZE, (index + 1) * BATCH_SIZE)
        small = [Image.open(path).resize((128, 128), Image.LANCZOS) for path in self.paths[rows]]
        return np.array(small, "float32")[..., None] / 255, self.labels[rows]


model = keras.Sequential([keras.Input((128, 128, 1))])
for filters in (16, 32, 64):
    model.add(layers.Conv2D(filters, 3, strides=2, activation="relu"))
model.add(layers.GlobalAveragePooling2D())
model.add(layers.Dense(1, activation="sigmoid"))
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
with tempfile.TemporaryDirectory() as folder:
    paths = [f"{folder}/{index}.png" for index in range(FILES)]
    for path in paths:
        shades = np.random.randint(16, size=(1400, 1400)) + np.linspace(0, 200, 1400)
        Image.fromarray(shades.astype("uint8")).save(path, compress_level=1)
    # The files are used many times over, to keep the set-up short.
    model.fit(Radiographs(paths * 6), epochs=4)
