"""What `PerfMonitor` adds to a one-minute `fit`, with its imports, its trace and its report.

Three threads of one process each fit a model of their own: two plain and one monitored. They take
turns by epoch in a shuffled order, so that the machine's drift cancels, and the two plain ones show
what noise is left. Separate processes differ by more than the cost, as their heaps do.
"""

import queue
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time

SECONDS = 60
WAYS = ("plain", "twin", "monitored")
MODELS = ("small MLP", "convnet", "LSTM", "long LSTM")
HEADER = (
    *("model", "plain `fit`", "added by the monitor", "booked as `monitoring`"),
    *("added to the median epoch", "plain twin"),
)

real_clock = time.perf_counter


class Waits(threading.local):
    seconds = 0.0


waits = Waits()


def own_clock() -> float:
    """It stands still during the others' turns, which the monitor would take for a slow hook."""
    return real_clock() - waits.seconds


def model_and_data(name):
    import planted
    from keras import layers

    if name == "small MLP":
        return planted.mlp(64), planted.samples(8000, 64)
    if name == "convnet":
        return planted.convnet(), planted.samples(768, 64, 64, 3)
    if name == "long LSTM":  # A step of this one gives the profiler tens of thousands of ops.
        both = layers.Bidirectional(layers.LSTM(64))
        return planted.classifier((500, 16), both), planted.samples(128, 500, 16)
    return planted.classifier((100, 16), layers.LSTM(64)), planted.samples(640, 100, 16)


class Fit(threading.Thread):
    """`seconds` are its own so far. `booked` are those that its report gives to the monitor."""

    def __init__(self, name, way) -> None:
        super().__init__(daemon=True)
        self.way, (self.model, self.data) = way, model_and_data(name)
        self.seconds = self.booked = 0.0
        self.epochs = []
        self._orders, self._turns = queue.Queue(), queue.Queue()
        self.start()

    def take_turn(self, is_last=False) -> None:
        self._orders.put(is_last)
        before, self.seconds = self.seconds, self._turns.get(timeout=SECONDS)
        self.epochs.append(self.seconds - before)

    def run(self) -> None:
        import keras

        self._orders.get()
        self._called_at = own_clock()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=self._pass_the_turn)]
        with tempfile.TemporaryDirectory() as logs:
            if self.way == "monitored":
                import keras_perfkit as kp

                callbacks.append(kp.callbacks.PerfMonitor(logs, verbose=False))
            self.model.fit(*self.data, epochs=10**4, callbacks=callbacks, verbose=0)
            seconds = own_clock() - self._called_at
            self.booked = callbacks[1].report.run.monitoring if callbacks[1:] else 0.0
        self._turns.put(seconds)

    def _pass_the_turn(self, epoch, logs) -> None:
        paused_at = real_clock()
        self._turns.put(own_clock() - self._called_at)
        self.model.stop_training = self._orders.get()
        waits.seconds += real_clock() - paused_at


def measure(name) -> list[str]:
    time.perf_counter = own_clock
    from pauses import free_iterators_on_threads

    free_iterators_on_threads()
    # Or the first thread would pay for what TensorFlow does once in a process.
    model, data = model_and_data(name)
    model.fit(*data, verbose=0)
    plain, twin, monitored = fits = [Fit(name, way) for way in WAYS]
    while plain.seconds < SECONDS:
        for each in random.sample(fits, len(fits)):
            each.take_turn()
    for each in fits:
        each.take_turn(is_last=True)
    mean = (plain.seconds + twin.seconds) / 2
    rounds = zip(plain.epochs, twin.epochs, monitored.epochs, strict=True)
    median = statistics.median(2 * ours / (one + other) for one, other, ours in rounds)
    return [
        name,
        f"{mean:.1f} s",
        f"{monitored.seconds / mean - 1:+.1%}",
        f"{monitored.booked / mean:.1%}",
        f"{median - 1:+.1%}",
        f"{twin.seconds / plain.seconds - 1:+.1%}",
    ]


def print_row(cells) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print_row(measure(*sys.argv[1:]))
    else:
        print_row(HEADER)
        print_row(["---"] * len(HEADER))
        for model_name in MODELS:
            subprocess.run([sys.executable, __file__, model_name], check=True)
