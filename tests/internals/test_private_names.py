"""One test for each private name of Keras and TensorFlow, which fails when that name moves."""

import functools
import hashlib
import sys
import zipfile

import keras
import pytest
import tensorflow as tf
from hub_support import TF1
from support import UpdateCounter, dataset, fit, tiny_model

from keras_perfkit.distribute._private_names import (
    batch_norm_moments,
    build_symbolically,
    gradient_sum,
)
from keras_perfkit.engine.following import follow
from keras_perfkit.engine.session import Session, patched
from keras_perfkit.hub._private_names import (
    asset_paths,
    declare_input_shape,
    fill_hub_cache,
    import_tensorflow_hub,
    in_safe_mode,
    parse_saved_model,
    plan_hub_download,
    saved_model_being_loaded,
)
from keras_perfkit.internals.keras_loops import (
    data_adapter,
    epoch_data,
    fits_in_this_thread,
    is_array_adapter,
    is_tf_data_adapter,
    keras_fetches_in_python,
    regrouped,
    steps_left,
    traced_step_of,
)
from keras_perfkit.internals.keras_models import (
    all_layers,
    compile_arguments,
    compiled_metrics,
    graph_nodes,
    has_mask,
    has_only_stock_metrics,
    learning_rate_source,
    own_variables,
    producer_of,
    samples_in_loss,
    slot_of,
    symbolic_graph,
)
from keras_perfkit.internals.tf_data import dataset_parts, quick_fetcher
from keras_perfkit.internals.tf_functions import quick_caller, traces_in_this_thread, traces_of
from keras_perfkit.internals.tf_graphs import (
    called_graphs,
    is_stateful_op,
    optimize_graph,
    variables_reader,
    written_variables,
)
from keras_perfkit.internals.tf_runtime import (
    onednn_is_on,
    op_determinism_is_enabled,
    profiler_options,
    runtime_config,
    runtime_has_started,
)
from keras_perfkit.profiling.reading.schema import XSpace
from keras_perfkit.transforms.metric_gate import run_if


def test_a_running_fit_shows_its_callback_list_and_its_epoch_loop():
    model, seen, session = tiny_model(), [], Session()

    def look(logs):
        seen.extend(fits_in_this_thread())
        shortened = functools.partial(regrouped, lambda items: iter(list(items)[:3]))
        session.wrap(seen[0].epoch_iterator, "_enumerate_iterator", shortened)

    spy = keras.callbacks.LambdaCallback(on_train_begin=look)
    fit(model, dataset(), spy)
    assert spy in seen[0].callbacks.callbacks
    assert seen[0].epoch_iterator.num_batches == len(seen[0].data) == 20
    assert int(model.optimizer.iterations) == 3
    assert list(fits_in_this_thread()) == []


def test_compiled_metrics_and_layers():
    model = tiny_model(lambda: keras.Sequential([keras.layers.ReLU(name="inner")]), metrics=["mae"])
    assert compiled_metrics(model) in model.metrics
    assert compiled_metrics(tiny_model()) is None
    assert "inner" in [layer.name for layer in all_layers(model)]


@pytest.mark.parametrize("argument", ["metrics", "weighted_metrics"])
def test_stock_metrics(argument):
    def own(y_true, y_pred):
        return y_pred

    def is_stock(*metrics):
        return has_only_stock_metrics(tiny_model(**{argument: list(metrics)}))

    assert is_stock(
        "mae", keras.metrics.AUC(), keras.metrics.MeanSquaredError(), keras.losses.huber
    )
    assert not any(map(is_stock, [own, keras.metrics.MeanMetricWrapper(own), UpdateCounter()]))


def test_masks_and_the_batch_loop():
    assert has_mask(keras.layers.Masking()(tf.zeros([1, 1, 1])))
    assert not has_mask(tf.zeros([1]))
    model, entered = tiny_model(), []

    def wrap(logs):
        epochs = next(fits_in_this_thread()).epoch_iterator
        context = epochs.catch_stop_iteration
        epochs.catch_stop_iteration = lambda: entered.append(True) or context()

    fit(model, dataset(8), keras.callbacks.LambdaCallback(on_train_begin=wrap), epochs=2)
    assert len(entered) == 2


def test_graph_of_a_model():
    square = keras.layers.Lambda(keras.ops.square, output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), square, keras.layers.Dropout(0.5)])
    graph = symbolic_graph(model)
    first, second = graph_nodes(graph)
    assert [first.operation, producer_of(graph.outputs[0])] == model.layers
    assert first.outputs[0] is second.input_tensors[0] is second.arguments.args[0]
    assert square._output_shape == (3,)
    assert [len(own_variables(layer)) for layer in (model, second.operation)] == [0, 1]
    Session().set(model, _trainable=False)
    assert (model.trainable, square.trainable) == (False, True)


def test_compile_arguments_and_optimizer_state():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 5)
    model = tiny_model(optimizer=keras.optimizers.AdamW(schedule), metrics=["mae"])
    optimizer = model.optimizer
    assert compile_arguments(model)["metrics"] == ["mae"]
    with Session() as session:
        session.set(optimizer, _learning_rate=None)
        assert not isinstance(optimizer.get_config()["learning_rate"], dict)
    assert learning_rate_source(optimizer) is schedule


def test_parts_of_a_dataset():
    source = tf.data.Dataset.range(3)
    parts = dataset_parts(source.map(lambda x: tf.cond(x > 0, lambda: -x, lambda: x)))
    assert (parts.class_name, parts.inputs) == ("MapDataset", [source])
    assert parts.attributes["force_synchronous"] is False
    (branch,) = (op for op in parts.function.graph.get_operations() if op.type == "StatelessIf")
    ops = [op.type for graph in called_graphs(branch) for op in graph.get_operations()]
    assert ops.count("Neg") == 1
    assert list(map(is_stateful_op, ["RandomUniform", "Neg"])) == [True, False]
    assert data_adapter(tf.ones((5, 1)), batch_size=2).num_batches == 3


def test_runtime_and_graph_optimizer():
    assert int(tf.add(1, 1)) == 2 and runtime_has_started()
    assert runtime_config().device_count["CPU"] == 1
    assert onednn_is_on() in (True, False)
    with tf.Graph().as_default() as graph:
        graph.add_to_collection("train_op", tf.negative(tf.constant(1.0) + 1))
        optimized = optimize_graph(tf.compat.v1.train.export_meta_graph())
    assert [node.op for node in optimized.node] == ["Const"]


def test_data_of_a_running_call():
    model, seen = tiny_model(), []

    def look(run):
        seen.append((epoch_data(run.epoch_iterator), run.epoch_iterator.data_adapter))
        run.session.set(run.epoch_iterator, _distributed_dataset=dataset(2))

    with Session.open(model, "spy") as session:
        follow(session, look)
        assert len(model.predict(tf.ones((5, 3)), 4, verbose=0)) == 2
    ((data, adapter),) = seen
    assert [len(batch) for batch in data] == [4, 1]
    assert is_array_adapter(adapter)
    assert not is_tf_data_adapter(adapter)


def test_what_keras_traces_its_step_for():
    model = tiny_model()
    model.make_train_function()
    step = traced_step_of(model.train_function)
    assert traces_of(step) == []
    fit(model, dataset(10))
    sizes = [trace.inputs[0].shape[0] for trace in traces_of(step)]
    assert sizes == ([4, None] if keras_fetches_in_python(model) else [None])
    assert samples_in_loss(model) == 10
    model.predict(dataset(4), verbose=0)
    assert len(traces_of(traced_step_of(model.predict_function))) == 1
    assert traced_step_of(lambda data: None) is None


def test_steps_left_in_an_epoch():
    model, left = tiny_model(), []

    def look(batch, logs):
        left.append(steps_left(next(fits_in_this_thread()).epoch_iterator, batch))

    spy = keras.callbacks.LambdaCallback(on_train_batch_begin=look)
    fit(model, dataset(20), spy, steps_per_epoch=3, epochs=2)
    assert left == [3, 2, 1, 2, 1]


def test_variables_that_a_function_writes():
    read, written = tf.Variable(1.0), tf.Variable(1)
    inner = tf.function(lambda: written.assign_add(tf.cast(read, "int32")))
    ((handle, dtype),) = written_variables(tf.function(lambda: inner()).get_concrete_function())
    assert (handle is written.handle, dtype) == (True, tf.int32)


def test_variables_are_read_in_one_op():
    variables = [tf.Variable(1.5), tf.Variable([2])]
    read = variables_reader([each.handle for each in variables])
    variables[1].assign([3])
    assert [each.numpy().tolist() for each in read()] == [1.5, [3]]


def test_quick_fetcher():
    fetch = quick_fetcher(iter(tf.data.Dataset.from_tensors({"b": 2, "a": 1})))
    assert list(map(int, fetch())) == [1, 2]
    with pytest.raises(tf.errors.OutOfRangeError):
        fetch()


def test_calling_and_tracing():
    model, before = tiny_model(optimizer="adam"), traces_in_this_thread()
    model.make_train_function()
    assert "loss" in model.train_function([next(iter(dataset()))])
    assert traces_in_this_thread() > before
    slots = [slot_of(model.optimizer, x, model.weights[0]) for x in ("_momentums", "_velocities")]
    assert ["momentum" in slots[0].name, "velocity" in slots[1].name] == [True, True]
    double = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([]))
    assert quick_caller(double)([tf.constant(2.0)]) == 4


def test_op_determinism():
    from tensorflow.python.framework.config import disable_op_determinism

    assert not op_determinism_is_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        assert op_determinism_is_enabled()
    finally:
        disable_op_determinism()


def test_run_if_is_not_lowered():
    count = tf.Variable(0)

    def add():
        count.assign_add(1)

    function = tf.function(lambda wanted: run_if(wanted, add))
    traced = function.get_concrete_function(tf.TensorSpec([], tf.bool))
    for wanted in (True, False):
        traced(tf.constant(wanted))
    (branch,) = (op for op in traced.graph.get_operations() if op.type == "While")
    assert (int(count), "_lower_using_switch_merge" in branch.node_def.attr) == (1, False)


def test_profiler_options_take_effect_and_traces_parse(tmp_path):
    def marked_in_python():
        pass

    with tf.profiler.experimental.Profile(str(tmp_path), profiler_options(2, 1, 1)):
        marked_in_python()
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = XSpace.FromString(path.read_bytes()).planes
    names = [entry.value.name for plane in planes for entry in plane.event_metadata]
    assert any("marked_in_python" in name for name in names)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_layer_can_tell_how_it_is_being_loaded(zipped, tmp_path):
    seen = []

    class Spy(keras.layers.Identity):
        @classmethod
        def from_config(cls, config):
            seen.append((in_safe_mode(), saved_model_being_loaded()))
            return cls(**config)

    model, path = tiny_model(Spy), tmp_path / ("model.keras" if zipped else "model")
    model.save(path, zipped=zipped)
    keras.models.load_model(path, {"Spy": Spy})
    keras.models.clone_model(model)
    assert seen[0][0] is True
    assert isinstance(seen[0][1], zipfile.ZipFile) if zipped else seen[0][1] == str(path)
    assert seen[1] == (False, None)


@pytest.mark.parametrize("dtype", ["float32", "string"])
def test_declared_input_shape_builds_a_sequential_model(dtype):
    first = keras.layers.Identity(dtype=dtype)
    declare_input_shape(first, (3,))
    (inputs,) = keras.Sequential([first, keras.layers.Identity()]).inputs
    assert (inputs.shape, inputs.dtype) == ((None, 3), dtype)


def test_tensorflow_hub_imports_and_shares_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFHUB_CACHE_DIR", str(tmp_path))
    handle = "http://127.0.0.1/module/1"
    plan = plan_hub_download(handle)
    assert plan.url == f"{handle}?tf-hub-format=compressed"
    assert plan.cache_entry == str(tmp_path / hashlib.sha1(handle.encode()).hexdigest())
    assert plan.ssl_context.check_hostname
    fill_hub_cache(
        handle, plan.cache_entry, lambda draft: tf.saved_model.save(tf.Module(), draft), 1
    )
    assert import_tensorflow_hub().resolve(handle) == plan.cache_entry
    assert parse_saved_model(plan.cache_entry).meta_graphs
    assert getattr(sys.modules.get("pkg_resources", sys), "__spec__", None), "the stand-in is left"


def test_asset_paths():
    folder = str(TF1 / "tf1_text")
    (graph,) = parse_saved_model(folder).meta_graphs
    assert asset_paths(folder, graph) == list(map(str, TF1.glob("tf1_text/assets/*")))


def test_the_step_runner_can_be_replaced():
    model, built = tiny_model(), []
    replacements = {
        "_make_function": lambda step: lambda iterator: {"own": 1.0},
        "_maybe_symbolic_build": lambda **data: built.append(data),
    }
    with patched(model, **replacements):
        assert fit(model, dataset()) == {"own": [1.0]} and len(built) == 1
    build_symbolically(model, dataset().element_spec)
    assert model.optimizer.built
    assert callable(getattr(keras.layers.BatchNormalization, batch_norm_moments()))


def test_what_keras_calls_for_each_replica():
    owner, name = keras.optimizers.SGD, gradient_sum()
    original = getattr(owner, name)
    with Session() as session, pytest.raises(ZeroDivisionError):
        session.wrap(owner, name, lambda *_: 1 / 0)
        fit(tiny_model(), dataset())
    assert getattr(owner, name) is original
