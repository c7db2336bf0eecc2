"""A small network has slower steps once `MirroredStrategy` spreads them over four devices.

After https://github.com/tensorflow/tensorflow/issues/41213, which is about four GPUs. Logical CPUs
in their place, the network and the sizes are ours.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
keras.utils.set_random_seed(1)
features = np.random.randn(9600, 16).astype("float32")
targets = features[:, :1] * features[:, 1:2] + np.random.randn(len(features), 1).astype("float32")

with tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU")).scope():
    model = keras.Sequential(
        [keras.Input((16,)), layers.Dense(32, activation="relu"), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
model.fit(features, targets, batch_size=32, epochs=4)
