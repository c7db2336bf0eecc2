"""oneDNN's own log says which of its kernels ran, so nothing here is timed."""

from pathlib import Path

import pytest
from support import run_python

from keras_perfkit.internals.tf_kernels import onednn_is_built_in
from keras_perfkit.internals.tf_runtime import onednn_is_slow_on_one_image

pytestmark = pytest.mark.skipif(
    not (onednn_is_built_in() and onednn_is_slow_on_one_image()), reason="needs oneDNN's fault"
)

PROGRAM = """
    import keras_perfkit as kp
    {first_line}
    import keras, numpy as np, tensorflow as tf
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential([
        keras.Input((20, 20, 16)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 1),
        layers.Conv2D(8, 1, strides=2),
        layers.Conv2DTranspose(8, 3, strides=2),
        layers.Reshape((-1, 8)),
        layers.Conv1D(4, 3),
        layers.GlobalAveragePooling1D(),
    ])
    model.compile("sgd", "mse")
    x, y = np.random.rand(4, 20, 20, 16).astype("float32"), np.ones((4, 4), "float32")
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(1), verbose=0)
    model.fit(((x[n, None], y[n, None]) for n in range(4)), verbose=0)
    outputs = [model.predict(x[:n], verbose=0)[0] for n in (4, 3, 1)]
    outputs += [model(x[:1])[0], tf.function(model)(x[:1])[0]]
    print("\\nresults", *np.ravel(outputs))
"""


def run(code, onednn="1"):
    log = run_python(code, TF_ENABLE_ONEDNN_OPTS=onednn, ONEDNN_VERBOSE="1").splitlines()
    kernels = {line.split(",")[6] for line in log if ",exec,cpu,convolution," in line}
    (results,) = (line.split()[1:] for line in log if line.startswith("results"))
    return kernels, [float(each) for each in results]


def test_one_image_gets_a_fast_kernel_and_keras_s_results():
    kernels, results = run(PROGRAM.format(first_line="kp.accelerate(verbose=False)"))
    plain_kernels, expected = run(PROGRAM.format(first_line=""))
    assert "ref:any" in plain_kernels - kernels
    assert results == pytest.approx(expected, abs=1e-5)


def test_one_image_gets_a_fast_kernel_in_a_saved_module_too(tmp_path):
    program = """
        import keras_perfkit as kp
        {first_line}
        import keras, numpy as np, tensorflow as tf
        from keras import layers

        keras.utils.set_random_seed(0)
        x, y = np.random.rand(8, 32, 32, 16).astype("float32"), np.ones((8, 1), "float32")
        parts = layers.Conv2D(32, 3), layers.GlobalAveragePooling2D()
        path, outputs = "{folder}", []
        keras.Sequential([keras.Input(x.shape[1:]), *parts]).export(path, verbose=False)
        hubs = kp.hub.KerasLayer(path, signature="serve", output_key="output_0")
        for layer in (layers.TFSMLayer(path, trainable=False), hubs):
            for rows in (4, 1):
                model = keras.Sequential([keras.Input(x.shape[1:]), layer, layers.Dense(1)])
                model.compile("sgd", "mse")
                {line}
                options = dict(validation_data=(-x[:3], y[:3]), validation_batch_size=1, verbose=0)
                outputs += model.fit(x, y, rows, 2, shuffle=False, **options).history["val_loss"]
            outputs += [model.predict(x[:1], verbose=0).sum(), np.sum(model(x[:1]))]
        print("\\nresults", *outputs)
    """

    def run_with(first_line="", line=""):
        return run(program.format(first_line=first_line, line=line, folder=tmp_path))

    remembering = 'kp.speedups.apply(model, "remembered_features")'
    kernels, results = run_with("kp.configure(onednn=True)", remembering)
    plain_kernels, expected = run_with()
    assert "ref:any" in plain_kernels - kernels
    assert results == pytest.approx(expected, rel=1e-4, abs=1e-5)


def assert_fast_and_the_same(program):
    strict = "import warnings; warnings.simplefilter('error', kp.PerfkitWarning)"
    kernels, results = run(program.format(first_line=f"kp.configure(onednn=True); {strict}"))
    plain_kernels, expected = run(program.format(first_line=""))
    assert "ref:any" in plain_kernels - kernels
    assert results == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_module_is_fine_tuned_on_single_images_with_a_fast_kernel(tmp_path):
    assert_fast_and_the_same(f"""
        import keras_perfkit as kp
        {{first_line}}
        import keras, numpy as np, tensorflow as tf, tf_keras

        tf_keras.utils.set_random_seed(0)
        x, y = np.random.rand(4, 12, 12, 16).astype("float32"), np.ones((4, 1), "float32")
        layers = tf_keras.layers
        parts = [layers.Conv2D(32, 3, activation="swish"), layers.BatchNormalization(momentum=0.5)]
        parts += [layers.Dropout(0.3, seed=1), layers.Conv2D(8, 1), layers.Conv2D(8, 1, strides=2)]
        parts += [layers.Reshape((-1, 8)), layers.Conv1D(8, 3), layers.GlobalAveragePooling1D()]
        tf.saved_model.save(tf_keras.Sequential([layers.Input(x.shape[1:]), *parts]), "{tmp_path}")
        module = kp.hub.KerasLayer("{tmp_path}", trainable=True)
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(x.shape[1:]), module, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        losses = model.fit(x, y, 1, 2, shuffle=False, verbose=0).history["loss"]
        print("\\nresults", *losses, *(n for each in model.get_weights() for n in each.flat[:9]))
    """)


def test_a_saved_model_that_is_called_by_hand_gets_a_fast_kernel(tmp_path):
    old_module = Path(__file__).parents[1] / "data/hub_modules/tf1_image"
    assert_fast_and_the_same(f"""
        import keras_perfkit as kp
        {{first_line}}
        import numpy as np, tensorflow as tf

        numbers = np.random.default_rng(0)
        saved, any_image = tf.Module(), tf.TensorSpec([None, None, 16], tf.uint8)
        saved.filter = tf.Variable(numbers.normal(size=(3, 3, 16, 16)).astype("float32") / 9)
        convolve = lambda x: tf.nn.conv2d(x, saved.filter, 2, "SAME")
        saved.of_a_batch = tf.function(
            lambda x: dict(mixed=convolve(x) + tf.reduce_mean(x), rows=tf.shape(x)[0]),
            input_signature=[tf.TensorSpec([None, None, None, 16])],
        )
        saved.of_an_image = tf.function(
            lambda image: convolve(tf.cast(image[None], "float32") / 255), [any_image]
        )
        tf.saved_model.save(saved, "{tmp_path}", signatures=saved.of_a_batch)
        module = tf.saved_model.load("{tmp_path}")
        x = tf.constant(numbers.random((2, 8, 8, 16), "float32"))
        outputs = [module.of_a_batch(x), module.of_a_batch(x[:1])]
        outputs += [module.signatures["serving_default"](x[:1])]
        outputs += [module.of_an_image(tf.cast(255 * x[0], "uint8"))]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(module.of_a_batch(x[:1])["mixed"] ** 2)
        outputs += [tape.gradient(loss, module.filter)]
        module.filter.assign(2 * module.filter)
        outputs += [module.of_a_batch(x[:1])]
        old = tf.saved_model.load("{old_module}", tags=[])
        outputs += [old.signatures["default"](x[:1, ..., :3])]
        print("\\nresults", *(n for each in tf.nest.flatten(outputs) for n in np.ravel(each)[:9]))
    """)


def test_a_saved_model_s_groups_and_its_export_stay_as_they_are(tmp_path):
    code = f"""
        import keras_perfkit as kp
        kp.configure(onednn=True)
        import tensorflow as tf, warnings

        warnings.simplefilter("error", kp.PerfkitWarning)
        saved = tf.Module()
        saved.filters = [tf.Variable(tf.ones([3, 3, channels, 4])) for channels in (4, 2)]
        saved.call = tf.function(
            lambda x: [tf.nn.conv2d(x, each, 1, "VALID") for each in saved.filters],
            [tf.TensorSpec([1, 3, 3, 4])],
        )
        tf.saved_model.save(saved, "{tmp_path}/first")
        module = tf.saved_model.load("{tmp_path}/first")
        print(*(each.numpy().max() for each in module.call(tf.ones([1, 3, 3, 4]))))
        tf.saved_model.save(module, "{tmp_path}/second", signatures=module.call)
    """
    assert run_python(code).split() == ["36.0", "18.0"]
    assert b"Conv3D" not in (tmp_path / "second/saved_model.pb").read_bytes()


def test_a_module_that_mixes_images_is_given_only_the_user_s(tmp_path):
    code = f"""
        import keras_perfkit as kp
        kp.configure(onednn=True)
        import keras, tensorflow as tf

        mixing = keras.layers.Lambda(lambda x: x + tf.reduce_sum(x))
        keras.Sequential([keras.Input((2, 2, 1)), mixing]).export({str(tmp_path)!r}, verbose=False)
        print(keras.layers.TFSMLayer({str(tmp_path)!r})(tf.ones([1, 2, 2, 1])).numpy().max())
    """
    assert run_python(code).split() == ["5.0"]


def test_the_monitor_names_the_fault_and_its_line_removes_it(tmp_path):
    program = """
        import keras_perfkit as kp
        {first_line}
        import keras, numpy as np

        parts = keras.layers.Conv2D(32, 3), keras.layers.GlobalAveragePooling2D()
        model = keras.Sequential([keras.Input((16, 16, 16)), *parts])
        model.compile("sgd", "mse")
        {line}
        monitor = kp.callbacks.PerfMonitor({folder!r}, verbose=False)
        model.fit(np.ones((4, 16, 16, 16)), np.ones((4, 32)), 1, callbacks=[monitor], verbose=0)
        print("\\nresults", sum(each.rule == "single-image" for each in monitor.report.findings))
    """
    for first_line, line, is_slow in (
        ("", "", True),
        ("", "kp.accelerate(model)", False),
        ("kp.configure(onednn=True)", "", False),
    ):
        code = program.format(first_line=first_line, line=line, folder=str(tmp_path))
        kernels, findings = run(code)
        assert ("ref:any" in kernels, findings) == (is_slow, [is_slow])


def test_single_ops_on_onednn_are_never_given_one_image():
    program = """
        import numpy as np, tensorflow as tf
        from keras_perfkit.kernels.onednn_ops import on_onednn

        filter, options = tf.random.normal([3, 3, 8, 8]), dict(strides=[1] * 4, padding="SAME")
        convolve = tf.function(
            lambda images: on_onednn("Conv2D", [images, filter], options),
            input_signature=[tf.TensorSpec([None, 6, 6, 8])],
        )
        for rows in range(4):
            images = tf.random.normal([rows, 6, 6, 8])
            expected = tf.nn.conv2d(images, filter, 1, "SAME")
            np.testing.assert_allclose(convolve(images), expected, atol=1e-4)
        print("\\nresults")
    """
    kernels, _ = run(program, onednn="0")
    assert kernels
    assert "ref:any" not in kernels


def test_exports_errors_and_empty_batches_stay_as_they_are(tmp_path):
    code = f"""
        import keras_perfkit as kp
        kp.configure(onednn=True)
        import keras, pytest, tensorflow as tf

        model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Conv2D(4, 3)])
        model.export({str(tmp_path)!r}, verbose=False)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Conv2D"):
            tf.nn.conv2d(tf.ones([1, 6, 6, 3]), tf.ones([3, 3, 2, 4]), 1, "SAME")

        @tf.function(input_signature=[tf.TensorSpec([None, 6, 6, 3])])
        def gradients(images):
            with tf.GradientTape() as tape:
                tape.watch(images)
                outputs = model(images)
            return tape.gradient(outputs, [images, model.weights[0]])

        of_images, of_filter = gradients(tf.ones([0, 6, 6, 3]))
        print(*of_images.shape, abs(of_filter.numpy()).max())
    """
    assert run_python(code).split() == ["0", "6", "6", "3", "0.0"]
    assert b"Conv3D" not in (tmp_path / "saved_model.pb").read_bytes()
