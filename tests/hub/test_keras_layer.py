import keras
import numpy as np
import pytest
import tensorflow as tf
from hub_support import IMAGES, NESTED, SENTENCES, TF1, regressor, train

import keras_perfkit as kp
from keras_perfkit.hub import KerasLayer

ROWS = np.float32([[1, 2], [4, 3]])
AS_DICT = {"signature": "pair", "signature_outputs_as_dict": True}
CASES = [
    ("image_module", {}, IMAGES),
    ("text_module", {}, SENTENCES),
    ("nested_module", {}, NESTED),
    ("nested_module", {"output_key": "ids"}, NESTED),
    ("nested_module", {"arguments": {"offset": 10.0}}, NESTED),
    ("nested_module", AS_DICT, {"a": ROWS, "b": ROWS.T}),
    ("tf1_image", {}, IMAGES),
    ("tf1_image", {"tags": {"train"}}, IMAGES),
    ("tf1_image", {"signature": "image_feature_vector", "output_key": "conv/map"}, IMAGES),
    ("tf1_multi", AS_DICT, {"x": ROWS, "y": ROWS.T}),
    ("tf1_refvar", {}, ROWS),
    ("tf1_text", {}, SENTENCES),
]


def handle_of(name, request):
    return str(TF1 / name) if name.startswith("tf1") else request.getfixturevalue(name)


@pytest.mark.parametrize(("module", "options", "inputs"), CASES)
def test_outputs_and_their_specs_equal_the_original(module, options, inputs, original, request):
    handle = handle_of(module, request)
    tensors = (
        tf.nest.map_structure(tf.constant, inputs)
        if isinstance(inputs, dict)
        else tf.constant(inputs)
    )
    expected = original(handle, **options)(tensors)
    layer = KerasLayer(handle, **options)
    symbolic = layer(
        tf.nest.map_structure(lambda t: keras.Input(t.shape[1:], dtype=t.dtype), tensors)
    )
    clone = KerasLayer.from_config(layer.get_config())
    for outputs in (layer(inputs), clone(tensors)):
        tf.nest.map_structure(np.testing.assert_array_equal, outputs, expected)
    for spec, tensor in zip(tf.nest.flatten(symbolic), tf.nest.flatten(expected), strict=True):
        assert (spec.shape[1:], spec.dtype) == (tuple(tensor.shape[1:]), tensor.dtype.name)


def test_tutorial_idioms_build_the_model_at_once(image_module, text_module):
    images = keras.Sequential([KerasLayer(image_module, input_shape=(8, 8, 3))])
    assert images.output_shape == (None, 4)
    first = KerasLayer(text_module, input_shape=[], dtype=tf.string, trainable=True)
    text = keras.Sequential([first, keras.layers.Dense(1)])
    assert (text.inputs[0].dtype, text.count_params()) == ("string", 9)
    text.compile("sgd", "mse", jit_compile=True)
    assert not text.jit_compile
    before = first.get_weights()[0]
    text.fit(np.array(SENTENCES, dtype=object), np.ones(4) * 5, verbose=0)
    assert not np.allclose(first.get_weights()[0], before)


def test_text_module_needs_no_dtype(text_module):
    model = keras.Sequential([KerasLayer(text_module)])
    np.testing.assert_array_equal(model.predict(tf.constant(["cat dog"]), verbose=0), [[1, 1]])


def test_loaded_object_and_plain_function_as_handles(image_module):
    loaded = kp.hub.load(image_module)
    layer = KerasLayer(loaded)
    assert layer.resolved_object is loaded
    np.testing.assert_array_equal(layer(IMAGES), loaded(IMAGES))
    assert float(KerasLayer(lambda x, plus: x + plus, arguments={"plus": 1})(2.0)) == 3
    with pytest.raises(NotImplementedError, match="path or URL"):
        layer.get_config()


def test_load_gives_signatures_for_the_tags():
    inference, training = (kp.hub.load(TF1 / "tf1_image", tags) for tags in (None, ["train"]))
    assert set(inference.signatures) == {"default", "image_feature_vector"}
    outputs = [
        m.signatures["default"](tf.constant(IMAGES))["default"] for m in (inference, training)
    ]
    assert not np.allclose(*outputs)


def test_output_shape_supplies_what_the_module_does_not_declare():
    def opaque(x):
        return tf.numpy_function(lambda x: x[:, :2], [x], tf.float32)

    with pytest.raises(ValueError, match="Pass `output_shape`"):
        KerasLayer(opaque)(keras.Input((3,)))
    assert KerasLayer(opaque, output_shape=[2])(keras.Input((3,))).shape == (None, 2)
    nested = KerasLayer(lambda x: {"a": opaque(x)}, output_shape={"a": (2,)})
    assert nested.compute_output_shape((5, 3)) == {"a": (5, 2)}
    with pytest.raises(ValueError, match=r"`output_shape` says \(7,\)"):
        KerasLayer(opaque, output_shape=[7])(np.ones((1, 3)))


def test_load_options_reach_tensorflow_and_the_config(image_module):
    options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
    config = KerasLayer(image_module, load_options=options).get_config()
    unrestored = KerasLayer.from_config(config)
    with pytest.raises(tf.errors.OpError):
        unrestored(IMAGES)


@pytest.mark.parametrize(
    ("module", "options", "inputs", "message"),
    [
        ("tf1_multi", {"signature": "nope"}, None, r"Unknown signature 'nope'.*'pair' from.*'sum'"),
        ("tf1_image", {"tags": ["serve"]}, None, r"tag sets: \[\], \['train'\]"),
        ("nested_module", {"signature": "pair"}, None, r"either output_key.*\['larger', 'sum'\]"),
        ("nested_module", {**AS_DICT, "output_key": "sum"}, None, "either output_key"),
        ("nested_module", {"signature_outputs_as_dict": True}, None, "only valid.*'pair'"),
        ("nested_module", {"output_key": "nope"}, NESTED, r"'nope'.*'ids': int32 \(1, 2\)"),
        ("nested_module", {"arguments": {"offset": 3.0}}, NESTED, "not saved for.*10.0"),
        ("nested_module", AS_DICT, {"a": ROWS}, r"takes \{'a': float32 \(None, 2\), 'b'"),
        ("image_module", {"output_key": "x"}, IMAGES, r"not a dict.*float32 \(8, 4\)"),
        ("image_module", {}, ROWS, r"takes float32 \(None, 8, 8, 3\). Received: float32 \(2, 2\)"),
        ("text_module", {}, ROWS, r"takes string \(None,\)"),
        ("tf1_image", {}, ROWS, r"takes \{'images': float32 \(None, 8, 8, 3\)"),
        ("tf1_multi", {"trainable": True}, ROWS, "unsupported for the TF1 Hub format"),
        ("nested_module", {**AS_DICT, "trainable": True}, ROWS, "unsupported for a SavedModel sig"),
    ],
)
def test_errors_list_what_the_module_offers(module, options, inputs, message, request):
    with pytest.raises(ValueError, match=message):
        KerasLayer(handle_of(module, request), **options)(inputs)


def test_other_errors(image_module, tmp_path):
    import tf_keras

    with pytest.raises(ValueError, match="mutually exclusive with setting `tags`"):
        KerasLayer(kp.hub.load(image_module), tags=["serve"])
    with pytest.raises(ValueError, match="not a SavedModel"):
        KerasLayer(tmp_path)
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": x}, [tf.TensorSpec([1])])
    tf.saved_model.save(module, str(tmp_path))
    with pytest.raises(ValueError, match=r"not callable.*'serving_default' from \{'x'"):
        KerasLayer(tmp_path)
    with pytest.raises(ValueError, match=r"arguments\['scale'\]` is not JSON"):
        KerasLayer(image_module, arguments={"scale": np.ones(2)}).get_config()
    with pytest.raises(TypeError, match="legacy `tf_keras`"):
        KerasLayer(image_module)(tf_keras.Input((8, 8, 3)))


def test_warns_once_when_there_is_nothing_to_train(nested_module):
    layer = KerasLayer(nested_module, trainable=True)
    with pytest.warns(kp.PerfkitWarning, match="zero trainable weights"):
        layer(NESTED)
    layer(NESTED)


def test_weights_are_the_modules_own_variables(image_module):
    layer = KerasLayer(image_module, trainable=True)
    stored = {id(variable) for variable in layer.resolved_object.variables}
    assert {id(weight.value) for weight in layer.weights} == stored
    assert (len(layer.trainable_weights), len(layer.non_trainable_weights)) == (4, 2)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_fine_tunes_like_float32(policy, image_module):
    expected = train(regressor(KerasLayer(image_module, trainable=True)))
    keras.mixed_precision.set_global_policy(policy)
    layer = KerasLayer(image_module, trainable=True)
    assert layer(tf.cast(IMAGES, layer.compute_dtype)).dtype == tf.float32
    losses = train(regressor(layer, auto_scale_loss=False))
    assert losses == pytest.approx(expected, rel=0.05)


def test_xla_and_fused_steps_fine_tune_like_a_plain_fit(image_module, tmp_path):
    expected = train(regressor(KerasLayer(image_module, trainable=True)))
    model = regressor(KerasLayer(image_module, trainable=True), jit_compile=True)
    assert model.jit_compile
    assert train(kp.fuse_steps(model)) == pytest.approx(expected, rel=1e-4)
    assert not KerasLayer(TF1 / "tf1_refvar").supports_jit


def test_variables_of_one_name_become_weights_of_different_names(tmp_path):
    module = tf.train.Checkpoint()
    module.variables = [tf.Variable(1.0, name=name) for name in ("w", "w_2", "w", "w")]
    module.__call__ = tf.function(lambda x: x * tf.add_n(module.variables), [tf.TensorSpec([None])])
    tf.saved_model.save(module, str(tmp_path))
    assert len({each.name for each in KerasLayer(str(tmp_path)).weights}) == 4
