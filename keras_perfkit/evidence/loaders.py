"""What a loader costs behind the steps, and what workers for it would."""

import math

from keras_perfkit.evidence.circumstances import Circumstances
from keras_perfkit.evidence.evidence import READY_FETCH_MS, Evidence

# It records an event for each element.
_PROFILERS_SHARE_OF_A_QUICK_PIPELINE = 1 / 3
_MOST_WORKERS = 32
# Half of the cores are usually second threads, so each is slower when all are busy. TensorFlow
# has them so already, as it loads beside its steps.
PACE_OF_BUSY_CORES = 0.65
# A process is forked anew for each epoch.
SECONDS_TO_START_A_WORKER = 0.05
# Keras waits this long for a PyDataset's workers at the end of each epoch.
_STOPPING_WORKERS_MS = 100.0
# With workers it also stops prefetching, so a step waits while its batch passes into TensorFlow.
_PASSING_A_BATCH_MS = 1.0
# The rest of a step's overhead is TensorFlow's dispatch, which leaves the GIL free.
_MOST_GIL_MS = 1.0
# TensorFlow's part in each batch of a Python loader. It comes after the user's, on the same thread.
_CONVERTING_MS = 0.3


def background_ms(evidence: Evidence) -> float:
    """The loader's work, which hides behind slow steps and becomes the limit for fast ones."""
    kind, trace = evidence.circumstances.data_kind, evidence.steady_trace
    loader_ms = evidence.times and evidence.times.loader_ms
    if loader_ms and evidence.circumstances.is_tensorflow:
        return loader_ms + _CONVERTING_MS
    if not evidence.circumstances.is_tensorflow:
        return 0.0  # It runs between the steps, and hides behind none.
    if (
        not trace
        or kind == "arrays"
        or evidence.window_met_a_filling_cache
        or evidence.fills_a_cache
    ):
        return 0.0
    hidden = trace.pipeline_ms
    if kind != "tf.data":
        # A Python loader's time includes its waits for the GIL, which fused steps leave free.
        hidden = max(hidden - min(trace.median_overhead_ms, _MOST_GIL_MS), 0)
    return hidden - min(hidden, READY_FETCH_MS) * _PROFILERS_SHARE_OF_A_QUICK_PIPELINE


def cost_of_workers_ms(setup: Circumstances) -> float:
    stopping = _STOPPING_WORKERS_MS / (setup.epoch_steps or math.inf)
    return stopping + (_PASSING_A_BATCH_MS if setup.is_tensorflow else 0)


def workers_for(speed_up: float) -> int:
    return min(math.ceil(1.5 * speed_up) + 1, _MOST_WORKERS)
