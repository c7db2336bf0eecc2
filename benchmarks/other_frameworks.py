"""Times three models in PyTorch, in tf_keras and with `accelerate`, in turns."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import functools
import sys
import time

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch
from kernel_gains import RANDOM, ROUNDS, as_text
from torch import nn

import keras_perfkit as kp
from keras_perfkit.measure.compare import Stopping, compare

WORDS, LENGTH, STEPS = 10_000, 200, 16


def keras_convnet(layers, x):
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, activation="relu")(x))
    return layers.Dropout(0.4)(layers.Flatten()(x))


def torch_convnet():
    first, second = ((nn.Conv2d(*x, 3), nn.ReLU(), nn.MaxPool2d(2)) for x in ((1, 32), (32, 64)))
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Dropout(0.4), nn.Linear(1600, 10))
    return model.to(memory_format=torch.channels_last)


def keras_transformer(layers, tokens):
    x = layers.Embedding(WORDS, 64)(tokens)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.MultiHeadAttention(2, 32)(x, x)))
    hidden = layers.Dense(64)(layers.Dense(64, activation="relu")(x))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(hidden))
    return layers.GlobalAveragePooling1D()(x)


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 64), nn.Linear(64, 10)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.dense = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        self.norms, self.drop = nn.ModuleList(nn.LayerNorm(64) for _ in range(2)), nn.Dropout(0.1)

    def forward(self, tokens):
        x = self.words(tokens)
        x = self.norms[0](x + self.drop(self.attention(x, x, x, need_weights=False)[0]))
        return self.head(self.norms[1](x + self.drop(self.dense(x))).mean(1))


def keras_lstm(layers, tokens):
    return layers.Bidirectional(layers.LSTM(64))(layers.Embedding(WORDS, 64)(tokens))


class TorchLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 64), nn.Linear(128, 10)
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        _, (last, _) = self.lstm(self.words(tokens))
        return self.head(torch.cat([last[0], last[1]], 1))


TOKENS = RANDOM.integers(WORDS, size=(32, LENGTH), dtype="int32")
MODELS = {
    "convnet": (keras_convnet, torch_convnet, RANDOM.random((128, 28, 28, 1), "float32")),
    "transformer": (keras_transformer, TorchTransformer, TOKENS),
    "LSTM": (keras_lstm, TorchLstm, TOKENS),
}


def keras_turn(library, body, x, y, is_ours=False):
    inputs = library.Input(x.shape[1:], dtype=str(x.dtype))
    model = library.Model(inputs, library.layers.Dense(10)(body(library.layers, inputs)))
    model.compile("adam", library.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = tf.data.Dataset.from_tensors((x, y)).repeat(STEPS)
    if is_ours:
        # It chooses for a run of some length, whose rest is not needed.
        stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: stop_training(model))
        kp.accelerate(model, verbose=False).fit(data, epochs=40, verbose=0, callbacks=[stop])
    return functools.partial(model.fit, data, verbose=0, shuffle=False)


def stop_training(model):
    model.stop_training = True


def torch_turn(build, x, y, is_compiled=False):
    model, y = build(), torch.from_numpy(y)
    x = torch.from_numpy(x).permute(0, 3, 1, 2) if x.ndim == 4 else torch.from_numpy(x)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    call = torch.compile(model) if is_compiled else model

    def train():
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(call(x), y).backward()
            optimizer.step()

    return train


def step_seconds(train):
    time.sleep(0.2)  # The threads of the last contender spin for a while.
    started_at = time.perf_counter()
    train()
    return (time.perf_counter() - started_at) / STEPS


def main(names):
    print("| model | ours | tf_keras | PyTorch | `torch.compile` |\n|" + " --- |" * 5)
    for name in names:
        body, build, x = MODELS[name]
        y = RANDOM.integers(10, size=len(x))
        ways = [keras_turn(keras, body, x, y, is_ours=True), keras_turn(tf_keras, body, x, y)]
        ways += [torch_turn(build, x, y, is_compiled) for is_compiled in (False, True)]
        for train in ways:
            train()
        turns = {n: functools.partial(step_seconds, train) for n, train in enumerate(ways)}
        comparison = compare(turns, Stopping(ROUNDS, ROUNDS))
        peers = " | ".join(as_text(comparison.speed_up(n)) for n in (1, 2, 3))
        print(f"| {name} | {1000 * np.median(comparison.times[0]):.3g} ms | {peers} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
