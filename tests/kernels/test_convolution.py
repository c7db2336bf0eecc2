import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings, strategies as st
from keras import layers
from kernel_support import ROWS, assert_as_keras, batched, normal, penalized, regression
from support import run_python

import keras_perfkit as kp
from keras_perfkit.internals.tf_kernels import onednn_is_built_in
from keras_perfkit.internals.tf_runtime import onednn_is_on
from keras_perfkit.kernels import conv_forms, fastest, patches
from keras_perfkit.kernels.conv_forms import Convolution

ID, SHAPE = "convolution_kernel", (7, 6, 8)
PADDINGS = st.sampled_from(["same", "valid"])
SIZES = st.sampled_from([(3, 3), (1, 1), (2, 3)])


def check(make, speedup=ID, wrap=lambda build: build, shape=SHAPE, **options):
    build = regression(shape, lambda x: make()(layers.Dense(shape[-1])(x)))
    data = batched(normal(ROWS, *shape), normal(ROWS, 1, seed=1))
    return assert_as_keras(speedup, wrap(build), data, **options)


@given(SIZES, st.sampled_from([1, 2]), PADDINGS, st.sampled_from([1, 2, 9]), st.integers(1, 3))
def test_each_form_equals_tensorflow_s_op(size, stride, padding, filters, rows):
    shapes = (rows, *SHAPE), (*size, SHAPE[2], filters)
    conv = Convolution(*shapes, (1, stride, stride, 1), padding.upper(), onednn_is_built_in())
    images, filter, slopes = (normal(*each) for each in (*shapes, conv.outputs))
    cases = [
        (conv.forward_forms(), images, filter),
        (conv.input_forms(), filter, slopes),
        (conv.filter_forms(), images, slopes),
    ]

    @tf.function(autograph=False)
    def run():
        return [{n: f(*map(tf.constant, x)) for n, f in forms.items()} for forms, *x in cases]

    # In float64, which oneDNN does not take.
    sources = [tf.Variable(each, dtype=tf.float64) for each in (images, filter)]
    with tf.GradientTape() as tape:
        outputs = tf.nn.conv2d(*sources, stride, conv.padding)
    expected = [outputs, *tape.gradient(outputs, sources, tf.cast(slopes, tf.float64))]
    for results, reference in zip(run(), expected, strict=True):
        for each in results.values():
            np.testing.assert_allclose(each, reference, atol=2e-4)


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 5)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    PADDINGS,
    st.integers(0, 5),
    st.integers(1, 2000),
)
def test_patches_give_the_filter_s_gradient(size, strides, padding, rows, numbers_in_a_part):
    shapes = (4, *SHAPE), (*size, SHAPE[2], 3), (1, *strides, 1)
    conv = Convolution(*shapes, padding.upper(), adds_onednn=False)
    images, slopes = normal(rows, *SHAPE), normal(rows, *conv.outputs[1:], seed=1)
    expected = tf.raw_ops.Conv2DBackpropFilter(
        input=images.astype("float64"),
        filter_sizes=conv.filter,
        out_backprop=slopes.astype("float64"),
        strides=conv.strides,
        padding=conv.padding,
    )
    of = patches.Patches(*shapes, conv.outputs)
    specs = [tf.TensorSpec([None, *each.shape[1:]]) for each in (images, slopes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "_NUMBERS_IN_A_PART", numbers_in_a_part)
        for form in (of.filter_gradient, of.filter_gradient_in_parts):
            actual = tf.function(form, specs, autograph=False)(images, slopes)
            np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("kind", [layers.Conv2D, layers.Conv2DTranspose])
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_deep_convolution_trains_on_patches(kind, in_parts, monkeypatch):
    monkeypatch.setattr(conv_forms, "_favours_patches", lambda: True)
    if in_parts:
        monkeypatch.setattr(patches, "_NUMBERS_IN_A_PART", 50_000)
        monkeypatch.setattr(patches, "_MOST_NUMBERS", 50_000)

    def make():
        # Without the second, a transposed one would not know the shape of its slopes.
        parts = (each(32, 3, padding="same", activation="tanh") for each in (kind, layers.Conv2D))
        return keras.Sequential(list(parts))

    ops = check(make, shape=(9, 9, 32)).ops
    assert not [each for each in ops if each.endswith("Conv2DBackpropFilter")]
    assert any(each.endswith("While") for each in ops) == in_parts
    check(make, shape=(9, 9, 32), wrap=penalized)


def test_a_deep_pointwise_convolution_trains_as_a_product():
    def make():
        return layers.Conv2D(5, 1, activation="tanh")

    assert not [each for each in check(make, shape=(3, 2, 64)).ops if "Conv2D" in each]
    check(make, shape=(3, 2, 64), wrap=penalized)


@settings(max_examples=8)
@given(
    st.sampled_from([layers.Conv2D, layers.SeparableConv2D, layers.Conv2DTranspose]),
    st.sampled_from([1, 6]),
    SIZES,
    st.sampled_from([1, 2]),
    PADDINGS,
)
def test_equals_keras(kind, filters, size, stride, padding):
    # Where oneDNN is on, plain Keras gets these wrong.
    assume(size != (1, 1) or stride == 1 or not onednn_is_on())

    def make():
        pool = layers.MaxPooling2D(2, padding=padding)
        return keras.Sequential([kind(filters, size, stride, padding, activation="relu"), pool])

    check(make, is_used=None)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.Conv2D(12, 3, 2, "same", groups=4), SHAPE),
        (lambda: layers.Conv2D(8, 2, groups=8, dilation_rate=2), SHAPE),
        (lambda: layers.Conv1D(4, 3, padding="causal", groups=2), SHAPE[1:]),
    ],
    ids=["2D", "dilated", "1D"],
)
def test_groups_leave_xla(make, shape):
    assert "PartitionedCall" not in check(make, shape=shape).ops


def test_a_gradient_of_its_gradient_is_right():
    def make():
        parts = layers.Conv2D(8, 1, activation="tanh"), layers.MaxPooling2D(), layers.Conv2D(1, 3)
        return keras.Sequential(parts)

    check(make, wrap=penalized)


@pytest.mark.skipif(not onednn_is_built_in(), reason="needs oneDNN's kernels")
def test_onednn_serves_single_ops_where_it_is_off_but_not_declined():
    code = """
        import os
        from kernels.test_convolution import *

        def make():
            parts = layers.SeparableConv2D(8, 3, 2, "same"), layers.Conv2D(8, 3, padding="same")
            last = layers.Conv2DTranspose(4, 2, 2), layers.Conv2D(4, 1, groups=2)
            pooled = layers.ReLU(), layers.MaxPooling2D(3, 2, "same")
            return keras.Sequential([*parts, *pooled, *last])

        assert not onednn_is_on()
        assert not [each for each in check(make).ops if "Mkl" in each]
        del os.environ["TF_ENABLE_ONEDNN_OPTS"]
        print(*sorted(check(make).ops))
        check(lambda: keras.Sequential(make().layers[:-1]), wrap=penalized)
    """
    ops = run_python(code, TF_ENABLE_ONEDNN_OPTS="0").split()
    names = ("Conv2D", "Conv2DBackpropFilter", "DepthwiseConv2dNative", "MaxPoolGrad")
    assert {f"_MklNative{name}" for name in names} <= set(ops)


@pytest.mark.skipif(not onednn_is_built_in(), reason="needs oneDNN's kernels")
def test_onednn_cannot_merge_a_bias_s_gradient_into_the_filter_s():
    code = """
        from kernels.test_convolution import *

        ranks, own = set(), tf.raw_ops.BiasAddGrad
        tf.raw_ops.BiasAddGrad = lambda **given: (
            ranks.add(given["out_backprop"].shape.rank) or own(**given)
        )
        check(lambda: layers.Conv2D(6, 3, activation="relu"))
        print(*ranks)
    """
    assert run_python(code, TF_ENABLE_ONEDNN_OPTS="1").split() == ["2"]


@pytest.mark.parametrize("line", ["kp.accelerate()", "kp.configure(onednn=True)"])
def test_onednn_is_kept_from_a_gradient_that_it_gets_wrong(line):
    code = f"""
        import keras_perfkit as kp
        {line}
        from kernels.test_convolution import *

        def gradient(layer, x, slopes):
            with tf.GradientTape() as tape:
                outputs = layer(x)
            return tape.gradient(outputs, layer.kernel, slopes)

        for sizes in ([12], [14, 12], [4, 4, 4]):
            kind = getattr(layers, f"Conv{{len(sizes)}}D")
            layer, x = kind(8, 1, strides=2), tf.constant(normal(4, *sizes, 3))
            slopes = tf.constant(normal(*layer(x).shape, seed=1))
            read = x.numpy()[(slice(None), *[slice(None, None, 2)] * len(sizes))]
            expected = read.reshape(-1, 3).T @ slopes.numpy().reshape(-1, 8)
            for function in (gradient, tf.function(gradient)):
                actual = np.squeeze(function(layer, x, slopes))
                np.testing.assert_allclose(actual, expected, atol=1e-3)
        print(onednn_is_on())
    """
    assert run_python(code, TF_ENABLE_ONEDNN_OPTS="1").split() == ["True"]


def test_a_slow_form_loses_and_is_timed_once(monkeypatch):
    now, runs = [0.0], []

    def taking(seconds):
        def work():
            now[0] += seconds
            runs.append(seconds)
            return True

        return lambda x: tf.numpy_function(work, [], tf.bool)

    monkeypatch.setattr(fastest, "perf_counter", lambda: now[0])
    forms = {"first": taking(1.0), "about equal": taking(0.95), "fast": taking(0.5)}
    assert fastest.fastest("an op", forms, [[1]], may_time=False) == "first"
    assert not runs
    assert fastest.fastest("an op", forms, [[1]], may_time=True) == "fast"
    count = len(runs)
    assert fastest.fastest("an op", forms, [[1]], may_time=True) == "fast"
    assert len(runs) == count
    del forms["fast"]
    assert fastest.fastest("another", forms, [[1]], may_time=True) == "first"


@settings(max_examples=6)
@given(st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_frozen_batch_norm_is_folded(is_depthwise, use_bias, center, scale, conv_trains):
    models = []

    def make():
        options = {"use_bias": use_bias, "trainable": conv_trains}
        conv = layers.DepthwiseConv2D(3, depth_multiplier=2, **options)
        norm = layers.BatchNormalization(center=center, scale=scale, trainable=False)
        return keras.Sequential([conv if is_depthwise else layers.Conv2D(4, 2, **options), norm])

    check(make, lambda model: models.append(kp.optimize(model, verbose=False)), is_used=None)
    assert "folded into its convolution" in str(models[0].rewrite_summary)


@pytest.mark.parametrize("epsilon", [1e-5, 1e-9])
def test_batch_norm_is_fused_with_any_epsilon(epsilon):
    def make():
        scaled = layers.Rescaling(math.sqrt(epsilon))
        return keras.Sequential([scaled, layers.BatchNormalization(epsilon=epsilon)])

    def accelerated(model):
        return kp.accelerate(model, skip=["fuse_steps"], verbose=False)

    assert "FusedBatchNormV3" in check(make, accelerated, is_used=None).ops
