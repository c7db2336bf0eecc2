"""Validation takes several times longer than training, on as many examples.

After https://github.com/keras-team/keras/issues/11267, with its two splits of one size. The reason
is ours: the training images are in memory, and the others are decoded anew in each epoch. So are
the network and the sizes.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)
images = np.random.randint(256, size=(1000, 48, 48, 3)).astype("float32")
labels = np.random.randint(5, size=len(images))
validation = keras.utils.image_dataset_from_directory(
    "large_photos", image_size=(48, 48), shuffle=False
)

model = keras.Sequential(
    [
        keras.Input((48, 48, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 3, strides=2, activation="relu"),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images, labels, epochs=11, validation_data=validation.prefetch(tf.data.AUTOTUNE))
