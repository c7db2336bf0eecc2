"""A stack of grouped convolutions is slow to train, though it has few weights.

After https://github.com/tensorflow/tensorflow/issues/49147, which is about a GPU, with its eight
groups. The network and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
images = np.random.rand(56, 16, 16, 3).astype("float32")
labels = np.random.randint(5, size=len(images))

model = keras.Sequential(
    [
        keras.Input((16, 16, 3)),
        layers.Conv2D(64, 1),
        *(layers.Conv2D(64, 3, padding="same", groups=8, activation="relu") for _ in range(3)),
        layers.GlobalAveragePooling2D(),
        layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(images, labels, batch_size=4, epochs=4)
