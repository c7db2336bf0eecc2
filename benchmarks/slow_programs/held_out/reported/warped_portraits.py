"""`ImageDataGenerator` reads and warps each portrait on one thread, while the network waits.

After https://github.com/keras-team/keras/issues/12683, with its settings of the generator and its
batches of 32. The pictures, their size and the network are ours.
"""

import tempfile

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
PORTRAITS, SIDE = 640, 160
table = pd.DataFrame({"path": [f"{number}.jpg" for number in range(PORTRAITS)]})
table["group"] = np.random.choice(["dark", "light"], PORTRAITS)

model = keras.Sequential(
    [
        keras.Input((SIDE, SIDE, 3)),
        layers.Conv2D(16, 5, strides=4, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
warps = tf.keras.preprocessing.image.ImageDataGenerator(
    rescale=1 / 255,
    rotation_range=40,
    width_shift_range=0.2,
    height_shift_range=0.2,
    shear_range=0.2,
    zoom_range=0.2,
    horizontal_flip=True,
)
with tempfile.TemporaryDirectory() as folder:
    for path, group in table.itertuples(index=False):
        pixels = np.random.randint(0, 200, (218, 178, 3), "uint8") + 20 * (group == "light")
        keras.utils.save_img(f"{folder}/{path}", pixels, scale=False)
    train = warps.flow_from_dataframe(
        table, folder, "path", "group", target_size=(SIDE, SIDE), class_mode="binary", seed=1
    )
    model.fit(train, epochs=3)
