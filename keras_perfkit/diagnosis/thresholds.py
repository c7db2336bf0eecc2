"""The figures on which a verdict and the order of its advice turn."""

# The share of each cause that remedies usually remove. The verdict is the cause with the most
# removable seconds.
REMOVABLE = {
    "input-bound": 1.0,
    "callback-bound": 1.0,
    "retracing": 1.0,
    "epoch-start-bound": 1.0,
    "short-calls": 1.0,
    "metrics-bound": 1.0,
    "copy-bound": 1.0,
    # Some of each of these has to stay.
    "validation-bound": 0.8,
    "optimizer-bound": 0.8,
    "overhead-bound": 0.8,
    # Better kernels halve it at best.
    "compute-bound": 0.5,
    # Little of it can go, and a short run is often a trial for a longer one.
    "startup-bound": 0.4,
}
# A slow batch hook also slows the step after it, which the clocks count as dispatch.
WEIGHT_OF_A_BATCH_HOOK = 1.5
# TensorFlow's pause is a random part of the epoch before it, so it weighs less than any cause.
WEIGHT_OF_A_PAUSE = 0.35
# A step that waits for this share, on a loader that works for that share, can get no quicker.
SHARE_OF_A_WAITING_STEP, SHARE_OF_A_BUSY_LOADER = 0.2, 0.9
# With too few steps to divide them, a cause outside them must take this much of the run.
SHARE_WITHOUT_STEADY_STEPS = 0.5
# Every short run is mostly its start, so that must also be long enough to be waited for.
SECONDS_OF_A_LONG_START = 5.0
# From this many calls on, a loop is taken to go on, so its start is no cause.
CALLS_OF_A_LOOP = 8

# Another part is mentioned from this share of the run, and a layer from this share of the compute.
NOTABLE_SHARE = 0.2
NOTABLE_LAYER_SHARE = 0.1
# Less is within the drift of a machine's speed.
GAIN_WORTH_A_LINE = 1.08
# Advice that saves this much of what the best saves is ranked by its safety, not by its gain.
NEARLY_AS_GOOD = 0.7
# A gain that takes the user's own rewriting counts for this much, beside one from a ready line.
WORTH_OF_AN_EDIT = 0.5
SATURATED_CPU_SHARE = 0.85
# A Python loader whose thread runs for this much of its time gains nothing from more threads.
BUSY_LOADER_SHARE = 0.5
