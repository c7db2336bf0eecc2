"""What the monitor reads of a `fit` decides which advice is safe."""

import keras
import pytest
import tensorflow as tf
from support import Batches, arrays, dataset, fit, tiny_model

from keras_perfkit.data.stages import stages_of
from keras_perfkit.engine.joining import fit_of
from keras_perfkit.monitoring import pipelines
from keras_perfkit.monitoring.circumstances import circumstances_of
from keras_perfkit.monitoring.steering import steering_callbacks
from keras_perfkit.monitoring.validation_data import validation_of


def read(reader, model, *callbacks, **options):
    """What `reader` finds as a `fit` begins."""

    def stop(logs):
        raise InterruptedError(reader(model))

    reading = keras.callbacks.LambdaCallback(on_train_begin=stop)
    with pytest.raises(InterruptedError) as raised:
        fit(model, dataset(4), *callbacks, reading, **options)
    return raised.value.args[0]


def batch_maximum(y_true, y_pred):
    return keras.ops.max(y_pred)


@pytest.mark.parametrize(
    ("compiled", "options", "may_grow"),
    [
        ({"metrics": ["mae", keras.metrics.AUC()]}, {}, True),
        ({}, {"validation_steps": 1}, False),
        ({"metrics": [batch_maximum]}, {}, False),
        ({"loss": "dice"}, {}, False),
        ({"loss": keras.losses.MeanSquaredError(reduction="sum")}, {}, False),
        ({"loss": keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")}, {}, False),
        ({"loss": keras.losses.SparseCategoricalCrossentropy(ignore_class=0)}, {}, False),
        ({}, {"validation_data": Batches(8)}, False),
    ],
)
def test_validation_batches_grow_only_if_the_logs_stay(compiled, options, may_grow):
    options = {"validation_data": arrays(8), **options}
    assert read(validation_of, tiny_model(**compiled), **options).may_grow == may_grow


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.sum(x))
        return x


@pytest.mark.parametrize(
    ("last", "may_grow"),
    [
        (lambda: [keras.layers.Dense(1)], False),
        (lambda: [keras.layers.GlobalAveragePooling1D()], True),
        (lambda: [keras.layers.GlobalAveragePooling1D(), Penalty()], False),
    ],
)
def test_a_masked_or_an_added_loss_depends_on_the_batches(last, may_grow):
    tokens = [keras.Input((3,)), keras.layers.Embedding(9, 1, mask_zero=True)]
    model = keras.Sequential([*tokens, *last()])
    model.compile("sgd", "mse")
    assert read(validation_of, model, validation_data=arrays(8)).may_grow == may_grow


@pytest.mark.parametrize(("monitor", "names"), [("val_f1", ["F1"]), ("val_mae", []), ("loss", [])])
def test_a_callback_steers_if_another_goes_by_the_log_that_it_writes(monitor, names):
    class F1(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_f1"] = 1.0

    model = tiny_model(metrics=["mae"])
    stopping = keras.callbacks.EarlyStopping(monitor, mode="max")
    fit(model, dataset(4))
    setup = read(lambda model: circumstances_of(fit_of(model), None), model, F1(), stopping)
    assert setup.steering_callbacks == (*names, "EarlyStopping")


class Counting(keras.callbacks.Callback):
    count = 0

    def on_epoch_end(self, epoch, logs=None):
        self.count += 1
        self.last, logs["count"] = logs["loss"], self.count


class Weighing(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.loader.weights = epoch


class Overwriting(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.weights[epoch] = 0


def setting_the_rate():
    return keras.callbacks.LambdaCallback(lambda *_: setattr(Counting, "learning" + "_rate", 0))


def schedule():
    return keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)


@pytest.mark.parametrize(
    ("makers", "data", "steers"),
    [
        ([Counting], Batches, False),
        ([Counting, keras.callbacks.TerminateOnNaN], dataset, False),
        ([Counting, schedule], dataset, True),
        ([Counting, setting_the_rate], dataset, True),
        ([setting_the_rate], dataset, True),
        ([Weighing], Batches, True),
        ([Overwriting], Batches, True),
        ([Overwriting], dataset, False),
    ],
)
def test_a_callback_steers_if_another_or_the_loader_may_read_what_it_keeps(makers, data, steers):
    callbacks, loads_in_python = [make() for make in makers], data is Batches
    names = steering_callbacks(callbacks, tiny_model(), loads_in_python)
    assert (type(callbacks[0]).__name__ in names) == steers


def test_the_logs_of_several_losses_depend_on_the_batches():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [keras.layers.Dense(1)(inputs) for _ in range(2)])
    model.compile("sgd", "mse")
    assert not read(validation_of, model, validation_data=arrays(8)).may_grow


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_type_of_the_layers_is_read(dtype):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype=dtype)])
    model.compile("sgd", "mse")
    setup = read(lambda model: circumstances_of(fit_of(model), None), model)
    assert setup.computes_in_float32 == (dtype == "float32")


def test_a_subclass_may_use_the_name_inputs():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inputs = keras.layers.Dense(1)

        def call(self, x):
            return self.inputs(x)

    model = Own()
    model.compile("sgd", "mse")
    assert read(validation_of, model, validation_data=arrays(8)).may_grow


def test_callbacks_that_set_weights_or_rates_are_told_from_those_that_watch():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Watching(keras.callbacks.Callback):
        settings = Settings()

    class Shrinking(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            return [each.assign(0.9 * each) for each in self.model.weights]

    callbacks = (Watching(), Shrinking(), keras.callbacks.ReduceLROnPlateau())
    setup = read(lambda model: circumstances_of(fit_of(model), None), tiny_model(), *callbacks)
    assert setup.steering_callbacks == ("Shrinking", "ReduceLROnPlateau")


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_shuffle_inside_a_function_rules_out_a_cache(shuffles):
    def records(count):
        found = tf.data.Dataset.range(count)
        return found.shuffle(4) if shuffles else found

    stages = stages_of(tf.data.Dataset.range(4).interleave(records))
    assert pipelines.would_gain_from_a_cache(stages) != shuffles


def test_workers_are_only_for_a_loader_that_is_indexed():
    data = pytest.importorskip("torch").utils.data

    class Loader(data.DataLoader):
        pass

    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    loaders = (Loader([1, 2]), Loader([1, 2], num_workers=1), Loader(Stream()))
    assert list(map(pipelines.workers_of, loaders)) == [0, 1, None]
    assert set(map(pipelines.kind_of, loaders)) == {"DataLoader"}
