"""A detector trains slowly, because its generator matches anchors to boxes in Python loops.

After https://github.com/yhenon/keras-frcnn/issues/150. The pictures, the anchors, the network and
the sizes are ours.
"""

import itertools

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
SIDE, STRIDE = 128, 8
CELLS = SIDE // STRIDE
SHAPES = [(size * ratio, size / ratio) for size in (16, 28, 44) for ratio in (0.7, 1, 1.4)]


def overlap(first, second):
    height = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    width = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return height * width / (areas - height * width)


def example():
    corners = np.random.randint(SIDE - 48, size=(4, 2))
    boxes = np.hstack([corners, corners + np.random.randint(12, 48, (4, 2))]).tolist()
    picture = np.random.rand(SIDE, SIDE, 1).astype("float32")
    for top, left, bottom, right in boxes:
        picture[top:bottom, left:right] += 1
    targets = np.zeros((CELLS, CELLS, len(SHAPES)), "float32")
    for row, column in itertools.product(range(CELLS), repeat=2):
        y, x = (row + 0.5) * STRIDE, (column + 0.5) * STRIDE
        for kind, (height, width) in enumerate(SHAPES):
            anchor = (y - height / 2, x - width / 2, y + height / 2, x + width / 2)
            targets[row, column, kind] = max(overlap(anchor, box) for box in boxes) > 0.4
    return picture, targets


def batches():
    while True:
        yield tuple(map(np.stack, zip(*(example() for _ in range(4)), strict=True)))


model = keras.Sequential([keras.Input((SIDE, SIDE, 1))])
for filters in (16, 32, 64):
    model.add(layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu"))
model.add(layers.Conv2D(len(SHAPES), 3, padding="same", activation="sigmoid"))
model.compile("adam", "binary_crossentropy")
model.fit(batches(), steps_per_epoch=27, epochs=4)
