"""What a diagnosis goes by, and the parts of a step and of the `fit` that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property

from keras_perfkit.evidence.circumstances import Circumstances
from keras_perfkit.records.diagnosis import StepSplit
from keras_perfkit.records.parts import AT_THE_START, FILLING, WAITING, Part
from keras_perfkit.records.timing import Counts, Retracing, SteadyTimes
from keras_perfkit.records.traces import TraceSummary

# Handing a ready batch to Python takes about this long.
READY_FETCH_MS = 0.15
# What the profiler adds to the time of each op that it records.
_PROFILER_MS_PER_OP = 0.0015
_CROWDING_LOADER_SHARE = 0.15
_MOST_LOADER_SHARE = 0.6
# Half of a machine's cores are usually the second threads of the others.
_CROWDED_CPU_SHARE = 0.5
_SLOWED_BY_FILLING = 1.3
# A step that is slowed by more than this many times the wait has another cause.
_MOST_SLOWED_BY_A_WAIT = 2
# A Python loader that runs for this much of a step keeps the step waiting for the GIL.
_GIL_SHARE = 0.5
# A pipeline's time in a trace includes its own waits for the GIL, so it must be busier still.
_GIL_SHARE_OF_A_PIPELINE = 0.8
# What Python and dispatch take of a small step that nothing holds up.
USUAL_OVERHEAD_MS = 1.0


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of a `fit`, or of a loop of them.

    Attributes:
        clocked: The parts that the clocks tell apart.
        error: What ended the run early.
        fused_step_ms: Of fused steps that were tried back to back on a ready batch.
        plain_step_ms: Likewise of the model's own.
    """

    circumstances: Circumstances
    times: SteadyTimes | None
    clocked: tuple[Part, ...]
    counts: Counts
    retracing: Retracing
    trace: TraceSummary | None
    error: str | None = None
    steps_per_call: int = 1
    matrix_flops_per_second: float | None = None
    fused_step_ms: float | None = None
    plain_step_ms: float | None = None

    @property
    def steady_trace(self) -> TraceSummary | None:
        trace = None if self.misses_the_gpu else self.trace
        return trace if trace and trace.compute_share and not trace.holds_warm_up else None

    @property
    def misses_the_gpu(self) -> bool:
        """The host's ops then only launch kernels, and say nothing of their time."""
        return bool(self.circumstances.has_gpu and self.trace and not self.trace.devices)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """So far. The steps' seconds are divided as a steady step's are."""
        shares, parts = self._shares_of_a_step(), list[Part]()
        for each in self.clocked:
            if each.kind == "steps":
                parts += (Part(kind, each.seconds * n) for kind, n in shares.items() if n > 0)
            elif each.kind == "validation" and (filling := self._filling_in(each.seconds)):
                parts.append(Part("first epoch", filling, FILLING))
                parts.append(replace(each, seconds=each.seconds - filling))
            else:
                parts.append(each)
        return tuple(parts)

    @cached_property
    def parts_by_the_end(self) -> tuple[Part, ...]:
        """As `parts`, with the steps that are still to come, and without the monitor."""
        once = (*AT_THE_START, *(() if self.retracing.is_repeated else ("retracing",)))
        growths = {**dict.fromkeys(once, 1.0), "validation": self.growth_of_validation}
        parts = []
        for each in (each for each in self.parts if each.kind != "monitoring"):
            if each.kind == "input" and self.fills_a_cache:
                epochs = self.epochs_by_the_end
                parts.append(Part("first epoch", each.seconds * self.growth / epochs, WAITING))
            elif each.name == FILLING and self.counts.validations_left:
                parts.append(replace(each, seconds=each.seconds / min(self.counts.validations, 1)))
            else:
                growth = growths.get(each.kind, self.growth)
                parts.append(replace(each, seconds=each.seconds * growth))
        return tuple(parts)

    @property
    def fills_a_cache(self) -> bool:
        """The first epoch is running, and its wait for input is likely to end with it."""
        setup, counts = self.circumstances, self.counts
        is_one_pass = not setup.has_steps_per_epoch and setup.loads_before_a_cache
        return is_one_pass and counts.epochs == 1 and self.epochs_by_the_end > 1

    @property
    def growth_of_validation(self) -> float:
        done, left = self.counts.validations, self.counts.validations_left
        return 1 + left / done if done and left is not None else self.growth

    @property
    def growth(self) -> float:
        """The steps of the whole run, over those so far."""
        return 1 + (self.counts.steps_left or 0) / max(self.counts.steps, 1)

    @property
    def epochs_by_the_end(self) -> float:
        epoch_steps = self.circumstances.epoch_steps
        if self.counts.steps_left and epoch_steps:
            return self.counts.steps * self.growth / epoch_steps
        return max(self.counts.epochs, 1)

    @property
    def passes_by_the_end(self) -> float:
        """How often the run reads each sample that it reads at all."""
        setup, epochs = self.circumstances, self.epochs_by_the_end
        if not (setup.samples and setup.batch_size):
            return epochs
        passes = self.counts.steps * self.growth * setup.batch_size / setup.samples
        if setup.has_steps_per_epoch or passes >= epochs:  # Each epoch reads on.
            return max(passes, 1)
        return float(passes / (1 - (1 - passes / epochs) ** epochs)) if passes else 1

    @property
    def seconds_left(self) -> float | None:
        is_validating = self.counts.validations % 1
        if not ((self.counts.steps_left or is_validating) and self.times):
            return None
        so_far = sum(each.seconds for each in self.parts if each.kind != "monitoring")
        return sum(each.seconds for each in self.parts_by_the_end) - so_far

    @property
    def steps_per_fused_call(self) -> float:
        """As far as the callbacks decide it. None can interrupt one of Keras's executions."""
        return max(self.circumstances.steps_between_callbacks, self.steps_per_call)

    @cached_property
    def split(self) -> StepSplit | None:
        """The clocks give the sizes. The trace, which is slowed, only divides what they cannot."""
        times, waiting = self.times, self._waiting_ms()
        if times is None or waiting is None:
            return None
        in_the_model = max(times.call_ms - waiting, 0)
        crowded_out = in_the_model * self.loader_share
        compute, copies = self._busy_ms(in_the_model - crowded_out)
        dispatch = in_the_model - crowded_out - compute - copies
        if self._is_just_handing_over(waiting, dispatch):
            waiting, dispatch = 0.0, dispatch + waiting
        overhead = dispatch + times.loop_ms
        held_up = min(self._python_loader_ms() - waiting, overhead - USUAL_OVERHEAD_MS)
        return StepSplit(
            input_ms=waiting + crowded_out + max(held_up, 0),
            compute_ms=compute,
            overhead_ms=overhead - max(held_up, 0),
            callbacks_ms=sum((each.ms_per_step for each in times.callbacks), 0.0),
            validation_ms=times.validation_ms,
            copy_ms=copies,
        )

    @property
    def cost_of_a_wait(self) -> float:
        """The time lost for each unit spent waiting between steps.

        The step that follows finds its threads asleep and its caches cold, and is slower for it.
        Under 1, the trace made too much of the cores that the loader takes.
        """
        times, split = self.times, self.split
        if not (times and split and self.plain_step_ms):
            return 1.0
        waits = split.input_ms + sum(c.ms_per_step for c in times.callbacks if c.is_in_a_step)
        slowed_by = split.compute_ms + split.overhead_ms - times.loop_ms - self.plain_step_ms
        return 1 + slowed_by / waits if -waits < slowed_by < _MOST_SLOWED_BY_A_WAIT * waits else 1.0

    @property
    def window_met_a_filling_cache(self) -> bool:
        """The pipeline's work in the trace is then no longer being done."""
        times, trace = self.times, self.steady_trace
        is_slower = bool(
            times and trace and trace.step_time_ms > _SLOWED_BY_FILLING * times.call_ms
        )
        return self.circumstances.has_cache and is_slower

    @property
    def loader_share(self) -> float:
        """The part of the cores that tf.data takes from a model that needs them."""
        times, trace, setup = self.times, self.steady_trace, self.circumstances
        if not times or not trace or setup.has_gpu or setup.data_kind != "tf.data":
            return 0.0
        if self.window_met_a_filling_cache:
            return 0.0
        share = trace.pipeline_op_ms / trace.step_time_ms / setup.cores
        is_crowded = share >= _CROWDING_LOADER_SHARE and times.cpu_share >= _CROWDED_CPU_SHARE
        return min(share, _MOST_LOADER_SHARE) if is_crowded else 0.0

    @property
    def executor_ms(self) -> float:
        """Between the ops of a traced graph on a CPU. It is their cost, and not the call's."""
        trace, setup = self.steady_trace, self.circumstances
        is_a_graph = setup.is_tensorflow and not setup.runs_eagerly and self.steps_per_call == 1
        if not (trace and is_a_graph) or trace.devices:
            return 0.0
        return min(trace.between_ops_ms, trace.median_overhead_ms)

    def _filling_in(self, validation_seconds: float) -> float:
        """What the first validation takes beyond a later one, or else beyond as many steps."""
        setup, counts, split = self.circumstances.validation, self.counts, self.split
        if not (setup and setup.fills_a_cache and split and counts.validations):
            return 0.0
        first = counts.first_validation_seconds
        if counts.validations > 1:
            return max(first - (validation_seconds - first) / (counts.validations - 1), 0)
        sizes = (setup.batch_size or 1) / (self.circumstances.batch_size or setup.batch_size or 1)
        batch_ms = split.overhead_ms + sizes * split.compute_ms
        return max(first - counts.validation_batches * batch_ms / 1000, 0)

    def _shares_of_a_step(self) -> dict[str, float]:
        split, trace = self.split, self.steady_trace
        if split is None:
            return {"steps": 1.0}
        phases = {each.name: each.share for each in trace.phases} if trace else {"steps": 1.0}
        phases["other ops"] = phases.pop("unattributed", 0.0 if phases else 1.0)
        ms = {
            "input": split.input_ms,
            "copies": split.copy_ms,
            **{name: share * split.compute_ms for name, share in phases.items()},
            "dispatch": split.overhead_ms,
        }
        return {kind: each / sum(ms.values()) for kind, each in ms.items()}

    def _python_loader_ms(self) -> float:
        """How long a loader on another thread holds the GIL for a batch, if that is notable."""
        times, trace, setup = self.times, self.steady_trace, self.circumstances
        if not times or not setup.is_tensorflow:
            return 0.0
        step_ms = times.call_ms + times.loop_ms
        if times.loader_ms is not None:
            return times.loader_cpu_ms if times.loader_cpu_ms >= _GIL_SHARE * step_ms else 0.0
        is_python = setup.data_kind == "PyDataset" or setup.pipeline_calls_python
        if not (trace and is_python) or setup.runs_eagerly or self.window_met_a_filling_cache:
            return 0.0
        share = min(trace.pipeline_ms / trace.step_time_ms, 1)
        return share * step_ms if share >= _GIL_SHARE_OF_A_PIPELINE else 0.0

    def _is_just_handing_over(self, waiting: float, dispatch: float) -> bool:
        if self.circumstances.data_kind == "arrays":
            return True
        # Fetching is an op called from Python, so it is slow on the machines where dispatch is.
        limit = max(dispatch / 2, READY_FETCH_MS)
        loader_ms = self.times.loader_ms if self.times else None
        if loader_ms is None or loader_ms >= READY_FETCH_MS:
            limit = min(limit, 4 * READY_FETCH_MS)  # A longer wait may be the loader's doing.
        return waiting < limit and not self.circumstances.is_fused

    def _waiting_ms(self) -> float | None:
        times, trace = self.times, self.steady_trace
        # On JAX a fetch overlaps with the step before, so its time is only an upper bound.
        if times and times.fetch_ms is not None and self.circumstances.backend != "JAX":
            return times.fetch_ms
        if self.circumstances.is_untraced_worker or self.misses_the_gpu:
            return 0.0  # It stays in the step's time, so that a callback can still be named.
        if not times or not trace or times.call_ms - (times.fetch_ms or 0) > 2 * trace.step_time_ms:
            return None  # The time goes to something that the window did not meet.
        waiting = trace.input_wait_share * trace.step_time_ms
        busy = trace.step_time_ms - waiting - self._profiler_ms(trace)
        # The window may have met a cache that was still filling.
        return min(times.fetch_ms or waiting, max(times.call_ms - busy, 0))

    def _busy_ms(self, in_the_model: float) -> tuple[float, float]:
        """In ops, and in copies. The rest is dispatch."""
        trace, setup = self.steady_trace, self.circumstances
        if trace is None:
            return in_the_model, 0.0
        compute = trace.compute_share * trace.step_time_ms - self._profiler_ms(trace)
        copies = trace.copy_share * trace.step_time_ms
        if trace.devices:
            # The GPU times its own work, and the profiler slows only the host.
            scale = min(in_the_model / (compute + copies), 1)
        elif setup.is_fused and not setup.unknown_callbacks:
            scale = in_the_model / compute
        else:
            scale = in_the_model / (compute + trace.median_overhead_ms)
            compute += self.executor_ms
        return scale * compute, scale * copies

    def _profiler_ms(self, trace: TraceSummary) -> float:
        if self.circumstances.uses_xla or trace.devices:
            return 0.0
        added = _PROFILER_MS_PER_OP * sum(op.calls for op in trace.ops)
        return min(added, trace.compute_share * trace.step_time_ms / 2)
