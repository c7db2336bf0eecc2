"""With Lookahead around Adam, a long time passes before the first step.

After https://github.com/tensorflow/addons/issues/2735, which is about a GPU. The optimizer's code,
with a branch for each weight, the deep narrow network and the short run are ours.
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(1)


class LookaheadAdam(keras.optimizers.Adam):
    def build(self, variables):
        super().build(variables)
        self.anchors = self.add_optimizer_variables(variables, "anchor")

    def update_step(self, gradient, variable, learning_rate):
        anchor = self.anchors[self._get_variable_index(variable)]

        def start():
            self.assign(anchor, variable)

        def pull_back():
            self.assign(anchor, (anchor + variable) / 2)
            self.assign(variable, anchor)

        ops.cond(ops.equal(self.iterations, 0), start, lambda: None)
        super().update_step(gradient, variable, learning_rate)
        ops.cond(ops.equal(self.iterations % 6, 5), pull_back, lambda: None)


features = np.random.randn(1920, 24).astype("float32")
targets = features[:, 0] * features[:, 1] + np.random.randn(len(features))

inputs = keras.Input((24,))
x = inputs
for _ in range(20):
    x = x + layers.Dense(24, activation="tanh")(layers.LayerNormalization()(x))
model = keras.Model(inputs, layers.Dense(1)(x))
model.compile(LookaheadAdam(), "mse")
model.fit(features, targets, batch_size=64, epochs=4)
