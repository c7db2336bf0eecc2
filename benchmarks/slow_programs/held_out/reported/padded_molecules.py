"""Every molecule is padded to the largest, so most of the arithmetic is done on zeros.

After https://github.com/keiserlab/keras-neural-graph-fingerprint/issues/7. The molecules, the graph
convolutions over a matrix of bonds and the sizes are ours.
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(1)
MOLECULES, MOST_ATOMS, ELEMENTS = 1024, 140, 16
sizes = np.random.randint(8, 30, MOLECULES)
sizes[0] = MOST_ATOMS
is_atom = (np.arange(MOST_ATOMS) < sizes[:, None]).astype("float32")
elements = np.random.randint(ELEMENTS, size=is_atom.shape)
atoms = np.eye(ELEMENTS, dtype="float32")[elements] * is_atom[..., None]
chain = sum(np.eye(MOST_ATOMS, k=offset, dtype="float32") for offset in (-1, 0, 1))
bonds = chain * is_atom[:, None] * is_atom[..., None]
solubility = atoms.sum(axis=1) @ np.random.normal(0, 0.2, ELEMENTS)

inputs = [keras.Input(atoms.shape[1:]), keras.Input(bonds.shape[1:])]
x, neighbours = inputs
for _ in range(4):
    x = layers.Dense(192, activation="relu", use_bias=False)(ops.matmul(neighbours, x))
model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
model.compile("adam", "mse")
model.fit([atoms, bonds], solubility, batch_size=32, epochs=4)
