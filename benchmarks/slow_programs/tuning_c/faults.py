"""The fault that each script of `programs/` is given, and how it is shortened."""

import difflib
import io
import string
import tarfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from edits import recompile, shorten, shortened
from keras import layers, ops
from scipy import ndimage


def decode_many_draws_of_each_code(call):
    class ManyDraws(type(call.model)):
        def loss_of(self, batch):
            return super().loss_of(ops.repeat(batch, 16, axis=0))

    call.model = ManyDraws()
    call.model.compile(optimizer="adam")
    call.x, call.batch_size, call.epochs = call.x[:512], 32, 3
    call.validation_data = call.validation_data.rebatch(32).take(1)


class CorrectedReviews(keras.utils.PyDataset):
    """Looks for the nearest known word to each misspelt one, whenever a review is drawn."""

    def __init__(self, tokens, labels):
        super().__init__()
        random = np.random.default_rng(0)
        letters = random.choice(list(string.ascii_lowercase), (10_000, 7))
        words = ["".join(word) for word in letters]
        self.numbers = {word: number for number, word in enumerate(words)}
        self.labels = labels
        self.reviews = [
            [words[token] + "e" * (random.random() < 0.02) for token in review[review > 0][:40]]
            for review in tokens
        ]

    def __len__(self):
        return len(self.reviews) // 16

    def number(self, word):
        if word not in self.numbers:
            (word,) = difflib.get_close_matches(word, self.numbers, n=1)
        return self.numbers[word]

    def __getitem__(self, index):
        rows = slice(index * 16, (index + 1) * 16)
        tokens = [[self.number(word) for word in review] for review in self.reviews[rows]]
        return keras.utils.pad_sequences(tokens, 40, padding="post"), self.labels[rows]


def correct_the_spelling_in_each_epoch(call):
    data = np.load("reviews.npz")
    call.x = CorrectedReviews(data["tokens"][:272], data["labels"][:272])
    call.epochs, call.validation_data = 3, call.validation_data.take(1)


def learn_from_two_rows_at_a_time(call):
    call.x = shortened(call.x, steps=3800, batch_size=2).prefetch(tf.data.AUTOTUNE)
    call.epochs, call.validation_data = 3, call.validation_data.take(4)


class ConfusionOfManyPhotos(keras.callbacks.Callback):
    def __init__(self, photos):
        super().__init__()
        self.photos = photos

    def on_epoch_end(self, epoch, logs=None):
        counts = np.zeros((5, 5), int)
        for images, labels in self.photos:
            guesses = ops.argmax(self.model(images, training=False), axis=1)
            np.add.at(counts, (labels, guesses), 1)
        print(counts)


def count_confusions_after_each_epoch(call):
    # One block to train keeps the tracing short.
    base = max(call.model.layers, key=lambda layer: len(layer.weights))
    for layer in base.layers[:143]:
        layer.trainable = False
    recompile(call.model, optimizer=keras.optimizers.Adam(1e-5))
    call.callbacks.append(ConfusionOfManyPhotos(call.x.take(9)))
    shorten(call, epochs=3, steps=10, batch_size=4)
    call.callbacks[0].patience = call.epochs


def enlarge_the_photos_for_the_base(call):
    base = keras.applications.MobileNetV2(
        (224, 224, 3), include_top=False, weights="mobilenet.weights.h5"
    )
    base.trainable = False
    _, rescale, _, *head = call.model.layers
    stem = [keras.Input((96, 96, 3)), layers.Resizing(224, 224), rescale]
    call.model = keras.Sequential([*stem, base, *head])
    call.model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    shorten(call, epochs=3, steps=16, batch_size=12)


class ArchivedPhotos(keras.utils.PyDataset):
    """Reads in a shuffled order. Each step back unpacks the archive from its start again."""

    def __init__(self, packed):
        super().__init__()
        self.archive = tarfile.TarFile.open(fileobj=packed)
        members = self.archive.getmembers()
        self.members = [members[at] for at in np.random.default_rng(0).permutation(len(members))]

    def __len__(self):
        return 22

    def __getitem__(self, index):
        members = self.members[index * 12 : (index + 1) * 12]
        files = [io.BytesIO(self.archive.extractfile(member).read()) for member in members]
        photos = [keras.utils.load_img(file, target_size=(96, 96)) for file in files]
        labels = [int(Path(member.name).parent.name[-1]) for member in members]
        return np.array(photos, "float32"), np.array(labels, "int32")


def read_from_a_compressed_archive(call):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for path in sorted(Path("photos").glob("*/*.jpg")):
            archive.add(path)
    packed.seek(0)
    call.x = ArchivedPhotos(packed)
    call.epochs, call.validation_data = 3, call.validation_data.take(1)


def average_noisy_forecasts_in_validation(call):
    class AveragedOverNoise(keras.Sequential):
        def test_step(self, data):
            windows, targets = data
            copies = ops.tile(ops.cast(windows, "float32"), (24, 1, 1))
            forecasts = self(copies + tf.random.normal(tf.shape(copies), stddev=0.05))
            forecast = ops.mean(ops.reshape(forecasts, (24, -1, 1)), axis=0)
            self.metrics[0].update_state(self.compute_loss(windows, targets, forecast))
            return self.compute_metrics(windows, targets, forecast)

    call.model = AveragedOverNoise([keras.Input((72, 7)), *call.model.layers])
    call.model.compile("rmsprop", "mse", metrics=["mae"])
    call.x, call.epochs = shortened(call.x, steps=20, batch_size=128), 7
    call.validation_data = call.validation_data.take(9)


def loop_over_the_rows_in_the_loss(call):
    rows = 160

    def focal_loss(labels, chances):
        # Tracing unrolls the loop, so the graph gets a copy of its body for each row.
        losses = []
        for row in range(rows):
            right = ops.where(labels[row, 0] > 0, chances[row, 0], 1 - chances[row, 0])
            losses.append(-ops.square(1 - right) * ops.log(right + 1e-7))
        return ops.stack(losses)

    shorten(call, epochs=3, steps=30, batch_size=rows)
    recompile(call.model, loss=focal_loss)


def compile_to_lower_the_rate(call):
    rate = 0.99 * float(call.model.optimizer.learning_rate)
    recompile(call.model, optimizer=keras.optimizers.Adam(rate), metrics=None)


def draw_unseen_films_before_each_epoch(call):
    pairs, films = call.x[:12_800], np.arange(10_000)
    random = np.random.default_rng(0)

    def batches():
        seen = (pairs[pairs[:, 0] == user, 1] for user in pairs[:, 0])
        unseen = [random.choice(np.setdiff1d(films, each, assume_unique=True)) for each in seen]
        both = np.vstack([pairs, np.column_stack([pairs[:, 0], unseen])])
        was_seen = (np.arange(len(both)) < len(pairs)).astype("float32")
        for rows in random.permutation(len(both)).reshape(-1, 1024):
            yield both[rows], was_seen[rows]

    signature = (tf.TensorSpec((None, 2), tf.int64), tf.TensorSpec((None,), tf.float32))
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    call.validation_data, call.validation_split = (call.x[-512:], call.y[-512:]), 0.0
    call.x = dataset.apply(tf.data.experimental.assert_cardinality(25)).prefetch(2)
    call.y, call.batch_size, call.epochs = None, None, 6
    call.callbacks[0].patience = call.epochs


def deform_each_image_elastically(call):
    random = np.random.default_rng(0)

    def deform(image):
        shifts = [ndimage.gaussian_filter(random.normal(size=(512, 512)), 32) for _ in range(2)]
        places = np.indices((512, 512)) / 4 + 400 * np.array(shifts)
        return ndimage.map_coordinates(image[..., 0], places, order=3)[::4, ::4, None]

    def deformed(image, mask):
        image = tf.ensure_shape(tf.numpy_function(deform, [image], tf.float32), image.shape)
        return image, tf.cast(image > 0.1, mask.dtype)

    call.x = call.x.unbatch().map(deformed).batch(2)
    shorten(call, epochs=3, steps=12, batch_size=2)


def balance_classes_after_decoding(call):
    photos = keras.utils.image_dataset_from_directory(
        "large_photos", image_size=(96, 96), batch_size=None, seed=1
    )
    # Nearly all photos are decoded only to be dropped, as when one class is rare.
    chances = tf.constant([0.05, 0.01, 0.01, 0.01, 0.01])
    kept = photos.repeat().filter(lambda photo, label: tf.random.uniform([]) < chances[label])
    call.x = kept.batch(4)
    shorten(call, epochs=3, steps=14, batch_size=4)


class WatchGradients(keras.callbacks.Callback):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels, self.norms = images, labels, []

    def on_train_batch_end(self, batch, logs=None):
        with tf.GradientTape() as tape:
            loss = keras.losses.sparse_categorical_crossentropy(
                self.labels, self.model(self.images)
            )
        gradients = tape.gradient(loss, self.model.trainable_weights)
        self.norms.append([float(tf.norm(gradient)) for gradient in gradients])


def watch_the_gradients_after_each_batch(call):
    call.callbacks.append(WatchGradients(call.x[-128:], call.y[-128:]))
    call.x, call.y, call.batch_size, call.epochs = call.x[:1440], call.y[:1440], 32, 3


def keep_the_word_vectors_apart(call):
    def likeness(vectors):
        frequent = ops.normalize(vectors[:4000])
        return ops.mean(ops.square(frequent @ ops.transpose(frequent)))

    call.model.layers[1].words.embeddings.regularizer = keras.regularizers.get(likeness)
    call.x, call.y, call.batch_size, call.epochs = call.x[:220], call.y[:220], 8, 3


class Shampoo(keras.optimizers.Optimizer):
    """Takes the roots of its statistics anew in each step, where every hundredth would do."""

    def build(self, variables):
        super().build(variables)
        self.statistics = [
            [self.add_variable((size, size)) for size in self.sides(variable)]
            for variable in variables
        ]

    @staticmethod
    def sides(variable):
        return int(np.prod(variable.shape[:-1])), variable.shape[-1]

    def update_step(self, gradient, variable, learning_rate):
        step = ops.reshape(tf.convert_to_tensor(gradient), self.sides(variable))
        squares = [step @ ops.transpose(step), ops.transpose(step) @ step]
        totals = self.statistics[self._get_variable_index(variable)]
        roots = []
        for total, square in zip(totals, squares, strict=True):
            self.assign_add(total, square)
            values, vectors = ops.eigh(total)
            roots.append(vectors * (ops.abs(values) + 1e-4) ** -0.25 @ ops.transpose(vectors))
        step = ops.reshape(roots[0] @ step @ roots[1], variable.shape)
        self.assign_sub(variable, learning_rate * step)


def precondition_in_each_step(call):
    # One block and a narrow head keep the tracing short.
    first_block = next(layer for layer in call.model.layers if isinstance(layer, layers.Dropout))
    x = layers.Flatten()(layers.Dense(16)(first_block.output))
    call.model = keras.Model(call.model.input, layers.Dense(10)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    call.model.compile(Shampoo(0.01), loss, metrics=["accuracy"])
    call.x, call.y, call.batch_size, call.epochs = call.x[:420], call.y[:420], 16, 3


FAULTS = {
    "autoencoder": decode_many_draws_of_each_code,
    "bidirectional_lstm": correct_the_spelling_in_each_epoch,
    "feature_space": learn_from_two_rows_at_a_time,
    "fine_tuning": count_confusions_after_each_epoch,
    "frozen_application": enlarge_the_photos_for_the_base,
    "frozen_hub_module": read_from_a_compressed_archive,
    "gru_forecaster": average_noisy_forecasts_in_validation,
    "lookups_in_the_model": loop_over_the_rows_in_the_loss,
    "q_learning": compile_to_lower_the_rate,
    "recommender": draw_unseen_films_before_each_epoch,
    "segmentation": deform_each_image_elastically,
    "separable_convnet": balance_classes_after_decoding,
    "small_convnet": watch_the_gradients_after_each_batch,
    "text_transformer": keep_the_word_vectors_apart,
    "vision_transformer": precondition_in_each_step,
}
# What is done to a `fit` that comes before the judged one.
FIRST_FITS = {"fine_tuning": lambda call: shorten(call, epochs=1, steps=2, batch_size=8)}
# A script's loop cannot be shortened through the arguments of `fit`, so it is cut off.
MOST_FITS = {"q_learning": 15}
