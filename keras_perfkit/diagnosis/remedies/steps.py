"""Advice on how the step is run: its dispatch, its optimizer, its compiling, and its calls."""

from collections.abc import Iterator
from dataclasses import replace

from keras_perfkit.evidence.evidence import USUAL_OVERHEAD_MS, Evidence
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.records.diagnosis import Advice
from keras_perfkit.speedups import catalog

# What each op of a step adds to its tracing, and how much longer one runs in eager mode.
_TRACING_SECONDS_PER_OP, _EAGER_SECONDS_PER_OP = 0.002, 5e-6
# More than these are likely to be the turns of a loop, which is traced once.
_MOST_TRACED_OPS = 500
_TRACING_IN_A_WARM_UP_OF_XLA = 0.6
_PADDING = (
    "def padded(batch, multiple=64):  # call it on each batch\n"
    "    ends = [(0, 0), (0, -batch.shape[1] % multiple)] + [(0, 0)] * (batch.ndim - 2)\n"
    "    return np.pad(batch, ends)"
)
_RESETTING = (
    "model.optimizer.build(model.trainable_variables)  # before the loop\n"
    "start = [(v, keras.ops.copy(v)) for v in model.variables + model.optimizer.variables]\n"
    "for variable, value in start:  # in the loop\n"
    "    variable.assign(value)"
)


def for_overhead(evidence: Evidence) -> Iterator[Advice]:
    setup = evidence.circumstances
    if setup.runs_eagerly and setup.backend != "PyTorch":
        yield _as_a_graph(evidence)
    if setup.is_mirrored:
        yield Advice(
            "Train on one device. Each replica has too little to do, to repay the exchange.",
            "strategy = tf.distribute.get_strategy()  # in place of yours, before the model",
            side_effect="Batch norm then sees whole batches, and each must fit on that device.",
            changes_learning=True,
        )
    if setup.draws_seeded_numbers:
        yield Advice(
            "Draw random numbers with `keras.random`. A seeded `tf.random` rules out fused steps.",
            "seeds = keras.random.SeedGenerator(0)  # in the layer's __init__\n"
            "noise = keras.random.normal((2, 3), seed=seeds)  # in its call",
            side_effect="The numbers are then others.",
            changes_learning=True,
        )
    for name in setup.unknown_callbacks if setup.may_fuse or setup.is_fused else ():
        yield Advice(
            f"If {name} acts on some batches only, give it a method that says on which. The "
            "steps between them can then be fused.",
            "def acts_on_batch(self, batch):\n    return batch % 100 == 0",
        )
    if setup.batch_size and setup.data_kind in ("arrays", "tf.data"):
        size = 4 * setup.batch_size
        yield Advice(
            "Use larger batches.",
            f"batch_size = {size}"
            if setup.data_kind == "arrays"
            else f"data = data.rebatch({size})",
            remedies={"batch_size": size},
            side_effect="There are then fewer steps, so tune the learning rate again.",
            changes_learning=True,
        )


def for_the_optimizer(evidence: Evidence) -> Iterator[Advice]:
    yield Advice(
        "Use an optimizer with no state. On TensorFlow it updates only the rows of an embedding "
        "that the batch has used.",
        "model.optimizer = keras.optimizers.SGD(0.01)",
        remedies={"optimizer": "SGD"},
        side_effect="Its learning rate needs tuning.",
        changes_learning=True,
    )


def for_the_metrics(evidence: Evidence) -> Iterator[Advice]:
    if "periodic_metrics" in evidence.circumstances.on_offer:
        return
    forecast = Forecast(evidence)
    forecast.scale(0, "metrics")
    yield Advice(
        "Compile without the costly metrics, and compute them after `fit`. Or make them cheaper, "
        "as with fewer thresholds.",
        'print(model.get_compile_config()["metrics"])  # those to choose from',
        forecast.gain,
        side_effect="The logs then lack them, also for callbacks that go by them.",
        changes_learning=bool(evidence.circumstances.steering_callbacks),
    )


def for_retracing(evidence: Evidence) -> Iterator[Advice]:
    seen, setup, forecast = evidence.retracing, evidence.circumstances, Forecast(evidence)
    if not seen.is_avoidable:
        return
    seconds = forecast.seconds["retracing"]
    stepping = _step_ms_without_retracing(evidence) * seen.steps * evidence.growth / 1000
    forecast.seconds["retracing"] = min(stepping, seconds)
    if evidence.counts.models > 1:
        if setup.has_one_design:  # Each trial of a search needs its trace.
            yield Advice(
                "Build one model before the loop, and reset it for each turn. It keeps its traces.",
                _RESETTING,
                forecast.gain,
                side_effect="Every turn then starts from the same weights.",
            )
        return
    if not seen.changing_shapes:
        title = "Compile once: each `compile` traces the step again."
        yield Advice(
            title, "print(model.get_compile_config())  # what to compile with", forecast.gain
        )
        return
    if setup.is_tensorflow and setup.uses_xla:
        title = "Leave XLA out, which compiles for each shape. A graph serves them all."
        in_a_graph = Forecast(evidence)
        in_a_graph.seconds["retracing"] = forecast.seconds["retracing"]
        in_a_graph.scale(_TRACING_IN_A_WARM_UP_OF_XLA, "compiling")
        yield _without_xla(title, in_a_graph.gain)
    yield Advice(
        "Give the batches one shape, or a few.",
        _PADDING,
        forecast.gain,
        side_effect="The model must mask or ignore the padding.",
        changes_learning=True,
    )


def for_the_start(evidence: Evidence) -> Iterator[Advice]:
    setup = evidence.circumstances
    if setup.is_tensorflow and setup.uses_xla:
        yield _without_xla("Leave XLA out of a short run, which cannot repay its compiling.", None)
    if setup.backend == "JAX":
        yield Advice(
            "Keep what XLA compiles, for the next run.",
            'import jax\njax.config.update("jax_compilation_cache_dir", "compiled")',
        )


def for_short_calls(evidence: Evidence) -> Iterator[Advice]:
    counts = evidence.counts
    lines = ["logs = model.train_on_batch(x, y)"] * (counts.steps == counts.calls > 0)
    if counts.inferences and counts.inference_batches <= counts.inferences:
        lines.append("outputs = model.predict_on_batch(x)")
    if lines and not evidence.circumstances.is_accelerated:
        yield Advice(
            "For a single batch, use the methods that prepare nothing.",
            "\n".join(lines),
            side_effect="They call no callbacks, and the logs are not reset between calls.",
        )


def _without_xla(title: str, gain: float | None) -> Advice:
    advice = catalog()["jit_compile"].advice(gain, False)
    return replace(advice, title=title, side_effect="Random layers then draw other numbers.")


def _as_a_graph(evidence: Evidence) -> Advice:
    setup, forecast, trace = evidence.circumstances, Forecast(evidence), evidence.steady_trace
    ops = sum(op.calls for op in trace.ops) if trace else 0
    left = USUAL_OVERHEAD_MS * forecast.steps / 1000 / max(forecast.seconds["dispatch"], 1e-6)
    forecast.scale(min(left, 1), "dispatch", "validation calls")
    forecast.seconds["compiling"] += _TRACING_SECONDS_PER_OP * min(ops, _MOST_TRACED_OPS)
    in_ops = forecast.seconds["other ops"]
    forecast.seconds["other ops"] -= min(_EAGER_SECONDS_PER_OP * ops * forecast.steps, 0.7 * in_ops)
    other = (
        "tf.config.run_functions_eagerly(False)"
        if setup.is_tensorflow
        else "model.jit_compile = True"
    )
    return Advice(
        "Run the step as a graph. Eager mode sends each op through Python.",
        f"model.run_eagerly = False\n{other}",
        forecast.gain,
        remedies={"run_eagerly": False},
        side_effect="Python of your own in the step then runs once: `.numpy()` fails, and "
        "`np.random` gives one value for good.",
    )


def _step_ms_without_retracing(evidence: Evidence) -> float:
    times, trace = evidence.times, evidence.trace
    traced_ms = trace.step_time_ms * trace.compute_share + USUAL_OVERHEAD_MS if trace else None
    is_clocked = times and evidence.retracing.steps < evidence.counts.steps
    clocked_ms = times.call_ms if times and is_clocked else None
    return evidence.plain_step_ms or clocked_ms or traced_ms or USUAL_OVERHEAD_MS
