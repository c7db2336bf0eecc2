"""A model's frozen part runs once for each sample, and its features are looked up after that."""

import functools
import importlib
import os

import keras

from keras_perfkit import backends
from keras_perfkit.engine.following import CHOOSES_A_RUNNER, follow, followed_fit
from keras_perfkit.engine.outlook import Outlook
from keras_perfkit.engine.plan import SHORT_RUN, Plan
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session, kept_on
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.internals.tf_runtime import onednn_is_on
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.remembering.frozen_part import NO_PART, Memory
from keras_perfkit.remembering.prospects import has_frozen_kernels, may_have_a_frozen_part
from keras_perfkit.remembering.runner import NOTHING_RECURS, Finding, user_acts_on_batches
from keras_perfkit.system.freed_memory import keep_freed_memory
from keras_perfkit.system.gpus import visible_gpus


class RememberedFeatures(Speedup):
    summary = "Compute the frozen layers once for each sample."
    serves_inference = True

    def why_not(self, model: keras.Model) -> str | None:
        return None if has_frozen_kernels(model) else "it has no frozen layer with a kernel"

    def estimate(self, forecast: Forecast) -> None:
        evidence = forecast.evidence
        if evidence.circumstances.has_a_frozen_part:
            frozen = {each.name for each in forecast.layers if not each.backward_ms}
            forecast.scale_layers("", 1 / evidence.passes_by_the_end, frozen)
            forecast.scale(0.75, "compiling")  # Validation shares the part's trace.

    def apply(self, session: Session, setting: bool) -> None:
        self.accelerate(session, None)

    def accelerate(self, session: Session, plan: Plan | None) -> None:
        memory = Memory()
        session.callback(memory.forget)
        follow(session, functools.partial(self._set_up, memory, plan), CHOOSES_A_RUNNER)

    def _set_up(self, memory: Memory, plan: Plan | None, run: Run) -> None:
        if run.mode == "predict":
            return
        backend = importlib.import_module(f"keras_perfkit.remembering.{keras.backend.backend()}")
        function = getattr(run.model, f"{run.mode}_function")
        new = functools.partial(Finding, memory, run.mode, takes_any_part=plan is None)
        finding = kept_on(function, (memory, run.transforms), new)
        reason = backend.why_not(run)
        if not (reason or finding.frozen or finding.why_not):
            reason = self._why_not_to_look(run, plan)
        if reason:
            memory.forget(run.mode)
        else:
            backend.take_on(run, finding)
        if finding.frozen and not reason:
            run.speedups.add("fuse_steps")  # It would give way, so it is not to be advised.
            if plan and "pooled_allocator" not in plan.skip and _allocates_each_tensor():
                keep_freed_memory()
        if plan and run.mode == "train":
            if reason := reason or finding.why_not:
                plan.leave_out(self.id, reason)
            run.session.callback(self._report, plan, finding, reason)

    def _why_not_to_look(self, run: Run, plan: Plan | None) -> str | None:
        if not (has_frozen_kernels(run.model) and may_have_a_frozen_part(run.model, run.mode)):
            return NO_PART
        is_seen_once = run.mode == "test" and not followed_fit(run.model)
        if plan and is_seen_once:
            return SHORT_RUN
        return _why_not_on_a_gpu(run) if plan and backends.current().gpu_names() else None

    def _report(self, plan: Plan, finding: Finding, reason: str | None) -> None:
        plan.remembered["features"] = finding.memory.bytes_held
        if reason or not finding.frozen:
            if finding.memory.bytes_held:
                plan.turn_on(self.id, f"in validation only: {reason or finding.why_not}")
            else:
                plan.leave_out(self.id, reason or finding.why_not or SHORT_RUN)
            return
        plan.why_no_gain = "Keras's own function did not run"
        store = finding.frozen.store
        if store.is_resting:
            plan.leave_out(self.id, NOTHING_RECURS)
            return
        plan.turn_on(self.id, "its gain is over a step that computes them", finding.gain)
        if store.is_full:
            plan.add_obstacle("Some features are computed anew, because the budget is used up.")


def _why_not_on_a_gpu(run: Run) -> str | None:
    if user_acts_on_batches(run):
        return "a callback's batch hook could change the frozen weights, which are on the GPU"
    outlook = Outlook.of(run.model, run.mode)
    return SHORT_RUN if outlook.batches_left < 2 * outlook.batches_in_a_pass else None


def _allocates_each_tensor() -> bool:
    if not runs_on_tensorflow() or visible_gpus():
        return False
    return not (onednn_is_on() or "TF_CPU_ALLOCATOR_USE_BFC" in os.environ)
