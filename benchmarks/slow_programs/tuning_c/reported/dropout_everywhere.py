"""Training takes several times longer once dropout and penalties are added to a network.

After https://github.com/keras-team/keras/issues/1714, which gives no code. The network, with
dropout on its large feature maps, and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
images = np.random.rand(1088, 48, 48, 3).astype("float32")
labels = np.random.randint(6, size=len(images))

model = keras.Sequential([keras.Input((48, 48, 3))])
for size in (3, 1, 1):
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": keras.regularizers.L1(1e-7)}
    model.add(layers.Conv2D(32, size, activation="relu", **penalties))
    model.add(layers.Dropout(0.25))
model.add(layers.GlobalAveragePooling2D())
model.add(layers.Dense(6, activation="softmax"))
model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images, labels, batch_size=32, epochs=4)
