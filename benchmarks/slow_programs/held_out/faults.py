"""One fault for each script of `programs/`, with the cuts that keep its run short."""

import sqlite3
import sys

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from edits import recompile, shorten, shortened
from keras import layers
from scipy import linalg
from scipy.spatial import distance


def running_script():
    return sys.modules["__main__"]


class FrechetDistance(keras.callbacks.Callback):
    """Compares generated images with real ones, by their pixels."""

    def __init__(self, images):
        super().__init__()
        self.real = images.reshape(len(images), -1)

    def on_epoch_end(self, epoch, logs=None):
        codes = np.random.randn(8000, 8).astype("float32")
        made = self.model.decoder.predict(codes, verbose=0).reshape(len(codes), -1)
        spreads = [np.cov(pixels.T) + 1e-6 * np.eye(784) for pixels in (self.real, made)]
        shared = linalg.sqrtm(spreads[0] @ spreads[1]).real
        shift = np.sum((self.real.mean(axis=0) - made.mean(axis=0)) ** 2)
        print("Distance:", shift + np.trace(sum(spreads) - 2 * shared))


def score_generated_images_after_each_epoch(call):
    call.callbacks.append(FrechetDistance(call.x))
    call.x, call.epochs = call.x[:1536], 4
    call.validation_data = call.validation_data.take(1)


def pad_far_beyond_the_longest_review(call):
    def padded(tokens, labels):
        return tf.pad(tokens, [(0, 0), (0, 1000 - tf.shape(tokens)[1])]), labels

    call.x = shortened(call.x.map(padded), steps=6, batch_size=64).prefetch(tf.data.AUTOTUNE)
    call.epochs, call.validation_data = 3, call.validation_data.take(1)


def encode_the_rows_before_batching(call):
    script = running_script()
    rows = script.rows.take(16_000).shuffle(16_000)
    call.x = rows.map(lambda features, label: (script.space(features), label)).batch(128)
    call.epochs, call.validation_data = 5, call.validation_data.take(4)


def unfreeze_everything_for_a_few_steps(call):
    # Each weight adds its clipping, decay and average to the graph that is traced.
    running_script().base.trainable = True
    optimizer = keras.optimizers.AdamW(1e-5, clipnorm=1.0, use_ema=True)
    recompile(call.model, optimizer=optimizer)
    shorten(call, epochs=3, steps=4, batch_size=8)
    call.callbacks[0].patience = call.epochs


def augment_before_shrinking(call):
    turn = layers.RandomRotation(0.05, seed=1)

    def augmented(photo, label):
        photo = tf.image.random_saturation(tf.image.random_hue(turn(photo), 0.05), 0.8, 1.2)
        return tf.image.resize(photo, (96, 96), "lanczos3", antialias=True), label

    photos = keras.utils.image_dataset_from_directory(
        "large_photos", image_size=(600, 800), batch_size=None, seed=1
    )
    call.x = photos.map(augmented).batch(8)
    shorten(call, epochs=3, steps=12, batch_size=8)


def validate_one_photo_at_a_time(call):
    call.x, call.epochs = shortened(call.x, steps=5, batch_size=32).prefetch(1), 4
    call.validation_data = call.validation_data.rebatch(1)


class FrameWindows(keras.utils.PyDataset):
    """Cuts each window out of a data frame by its dates, and fills its gaps there."""

    def __init__(self, readings):
        super().__init__()
        hours = pd.date_range("2020-01-01", periods=len(readings), freq="h")
        self.frame = pd.DataFrame(readings, index=hours)
        self.starts = np.random.default_rng(0).permutation(len(readings) - 80)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        starts = self.starts[index * 128 : (index + 1) * 128]
        windows = []
        for first in self.frame.index[starts]:
            is_inside = (self.frame.index >= first) & (
                self.frame.index < first + pd.Timedelta("3D")
            )
            windows.append(self.frame[is_inside].interpolate().clip(-4, 4).to_numpy())
        return np.array(windows, "float32"), self.frame[0].to_numpy()[starts + 78]


def cut_the_windows_with_pandas(call):
    call.x = FrameWindows(np.load("weather.npy")[:16_000])
    call.epochs, call.validation_data = 3, call.validation_data.take(2)


def leave_eager_debugging_on(call):
    recompile(call.model, metrics=["accuracy", keras.metrics.AUC()], run_eagerly=True)
    shorten(call, epochs=3, steps=70, batch_size=32)


def validate_each_replay(call):
    call.validation_split = 0.25


class QueriedRatings(keras.utils.PyDataset):
    """Lets the database draw each batch, for which it goes through the whole table."""

    def __init__(self, pairs, scores):
        super().__init__()
        self.database = sqlite3.connect(":memory:", check_same_thread=False)
        self.database.create_function("draw", 0, np.random.default_rng(0).random)
        self.database.execute("CREATE TABLE ratings (user INTEGER, film INTEGER, score REAL)")
        rows = zip(*pairs.T.tolist(), scores.tolist(), strict=True)
        self.database.executemany("INSERT INTO ratings VALUES (?, ?, ?)", rows)

    def __len__(self):
        return 70

    def __getitem__(self, index):
        query = "SELECT * FROM ratings ORDER BY draw() LIMIT 128"
        rows = np.array(self.database.execute(query).fetchall())
        return rows[:, :2].astype("int64"), rows[:, 2].astype("float32")


def draw_the_batches_from_a_database(call):
    call.validation_data, call.validation_split = (call.x[-1024:], call.y[-1024:]), 0.0
    call.x = QueriedRatings(call.x[:-1024], call.y[:-1024])
    call.y, call.batch_size, call.epochs = None, None, 3
    call.callbacks[0].patience = call.epochs


def report_the_hausdorff_distance(call):
    def farthest_miss(mask, chances):
        # As many pixels as the mask has, so that an untrained network is measured too.
        wanted = np.argwhere(mask[..., 0] > 0)
        likeliest = np.argsort(chances, axis=None)[-len(wanted) :]
        gaps = distance.cdist(wanted, np.column_stack(np.unravel_index(likeliest, (128, 128))))
        return max(gaps.min(axis=0).max(), gaps.min(axis=1).max())

    def mean_miss(masks, chances):
        return np.float32(np.mean(list(map(farthest_miss, masks, chances))))

    def hausdorff(masks, chances):
        return tf.reshape(tf.numpy_function(mean_miss, [masks, chances], tf.float32), ())

    recompile(call.model, metrics=["accuracy", hausdorff])
    call.x, call.epochs = shortened(call.x, steps=8, batch_size=2).prefetch(2), 3
    call.validation_data = shortened(call.validation_data, steps=1, batch_size=2)


def compute_in_double_precision(call):
    def widened(layer):
        is_augmenting = isinstance(layer, layers.RandomFlip | layers.RandomRotation)
        dtype = "float32" if is_augmenting else "float64"
        return type(layer).from_config(layer.get_config() | {"dtype": dtype})

    loss = call.model.loss
    call.model = keras.models.clone_model(call.model, clone_function=widened)
    call.model.compile(keras.optimizers.Adam(3e-4), loss, metrics=["accuracy"])
    shorten(call, epochs=3, steps=16, batch_size=16)


class AugmentedOneByOne(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels
        self.turn, self.shift = layers.RandomRotation(0.03), layers.RandomTranslation(0.1, 0.1)

    def __len__(self):
        return len(self.images) // 32

    def __getitem__(self, index):
        rows = slice(index * 32, (index + 1) * 32)
        images = [self.shift(self.turn(image)).numpy() for image in self.images[rows]]
        return np.array(images), self.labels[rows]


def call_the_augmenting_layers_for_each_image(call):
    call.validation_data, call.validation_split = (call.x[-256:], call.y[-256:]), 0.0
    call.x = AugmentedOneByOne(call.x[:416], call.y[:416])
    call.y, call.batch_size, call.epochs = None, None, 3


class FineLearningCurve(keras.callbacks.Callback):
    def __init__(self, tokens, labels):
        super().__init__()
        self.tokens, self.labels, self.accuracies = tokens, labels, []

    def on_train_batch_end(self, batch, logs=None):
        if batch % 4 == 0:
            chances = self.model.predict(self.tokens, verbose=0)[:, 0]
            self.accuracies.append(np.mean((chances > 0.5) == self.labels))


def measure_accuracy_every_few_batches(call):
    call.callbacks.append(FineLearningCurve(call.x[-1500:], call.y[-1500:]))
    call.x, call.y, call.epochs = call.x[:480], call.y[:480], 3


def halve_the_side_of_the_patches(call):
    script = running_script()
    script.PATCH, script.PATCHES = 2, 196
    loss = call.model.loss
    call.model = keras.models.clone_model(call.model)
    call.model.compile(keras.optimizers.AdamW(1e-3, weight_decay=1e-4), loss, metrics=["accuracy"])
    call.x, call.y, call.batch_size, call.epochs = call.x[:356], call.y[:356], 16, 3


FAULTS = {
    "autoencoder": score_generated_images_after_each_epoch,
    "bidirectional_lstm": pad_far_beyond_the_longest_review,
    "feature_space": encode_the_rows_before_batching,
    "fine_tuning": unfreeze_everything_for_a_few_steps,
    "frozen_application": augment_before_shrinking,
    "frozen_hub_module": validate_one_photo_at_a_time,
    "gru_forecaster": cut_the_windows_with_pandas,
    "lookups_in_the_model": leave_eager_debugging_on,
    "q_learning": validate_each_replay,
    "recommender": draw_the_batches_from_a_database,
    "segmentation": report_the_hausdorff_distance,
    "separable_convnet": compute_in_double_precision,
    "small_convnet": call_the_augmenting_layers_for_each_image,
    "text_transformer": measure_accuracy_every_few_batches,
    "vision_transformer": halve_the_side_of_the_patches,
}
# The `fit` that comes before the judged one is cut to a single step.
FIRST_FITS = {"fine_tuning": lambda call: shorten(call, epochs=1, steps=1, batch_size=8)}
# The number of calls after which a script's loop is stopped.
MOST_FITS = {"q_learning": 55}
