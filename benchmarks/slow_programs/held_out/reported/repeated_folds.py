"""Cross-validation builds a model for each fold, and each is traced anew for a moment of training.

After https://github.com/keras-team/keras/issues/12786, with its eight columns and its first layer.
The table, the other layers, the sizes, and a plain loop in place of scikit-learn are ours.
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
patients = np.random.randn(768, 8).astype("float32")
is_ill = (patients[:, :3].sum(axis=1) + np.random.randn(768) > 0).astype("float32")


def new_model():
    hidden = [layers.Dense(width, activation="relu") for width in (12, 8)]
    model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1, activation="sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


accuracies = []
for _ in range(2):
    for fold in np.random.permutation(768).reshape(8, -1):
        rest = np.setdiff1d(np.arange(768), fold)
        model = new_model()
        model.fit(patients[rest], is_ill[rest], batch_size=96, epochs=3, verbose=0)
        accuracies.append(model.evaluate(patients[fold], is_ill[fold], verbose=0)[1])
print("Accuracy:", np.mean(accuracies))
