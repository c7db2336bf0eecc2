"""A run reads a faster twin of the user's tf.data pipeline, with the same elements in order."""

import functools
from typing import Any

import tensorflow as tf

from keras_perfkit.engine.following import follow
from keras_perfkit.engine.outlook import Outlook
from keras_perfkit.engine.plan import SHORT_RUN, Plan
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.internals.keras_loops import epoch_data, is_tf_data_adapter
from keras_perfkit.internals.keras_models import runs_under_a_strategy
from keras_perfkit.kernels.workload import may_compile_parts
from keras_perfkit.repairing.repair import Need, Repaired, Repairs

# Reading and rebuilding a pipeline takes about as long as this many batches of a slow one.
_FEWEST_BATCHES = 32
_SECONDS_OF_A_REPAIR = 0.6
# To read a record, hash it, and find its result.
_LOOKUP_MS = 0.05


class RepairedPipeline(Speedup):
    summary = "Run pure stages of a tf.data pipeline in parallel, and remember costly ones."
    serves_inference = True

    def estimate(self, forecast: Forecast) -> None:
        evidence = forecast.evidence
        setup = evidence.circumstances
        # A stage that calls Python is not remembered, and is likely to be the slow one.
        if setup.has_a_costly_map and not setup.pipeline_calls_python:
            forecast.load_once(evidence.passes_by_the_end, _LOOKUP_MS * setup.lookups_in_a_step)
            forecast.seconds["preparing"] += _SECONDS_OF_A_REPAIR
        if setup.validation and setup.validation.has_a_costly_map:
            forecast.scale(1 / evidence.epochs_by_the_end, "validation input")

    def apply(self, session: Session, setting: bool) -> None:
        self.accelerate(session, None)

    def accelerate(self, session: Session, plan: Plan | None) -> None:
        repairs = Repairs()
        session.callback(repairs.clear)
        follow(session, functools.partial(self._set_up, repairs, plan))

    def _set_up(self, repairs: Repairs, plan: Plan | None, run: Run) -> None:
        reason = self._repair(repairs, plan, run)
        if plan and reason and run.mode == "train":
            plan.leave_out(self.id, reason)

    def _repair(self, repairs: Repairs, plan: Plan | None, run: Run) -> str | None:
        """Gives why not."""
        iterator = run.epoch_iterator
        if not is_tf_data_adapter(iterator.data_adapter):
            return "the data is not a tf.data pipeline"
        dataset: Any = epoch_data(iterator)
        if runs_under_a_strategy(run.model) or not isinstance(dataset, tf.data.Dataset):
            return "it runs under a strategy"
        epochs, steps = run.callbacks.params.get("epochs", 1), iterator.steps_per_epoch
        skip = plan.skip if plan else frozenset()
        may_compile = "augmentation_kernel" not in skip and may_compile_parts(run.model, skip)
        need = Need(max(epochs, 2), steps and steps * epochs, may_compile)
        if plan:
            outlook = Outlook.of(run.model, run.mode)
            if outlook.batches_left < _FEWEST_BATCHES and not repairs.has(dataset):
                return SHORT_RUN
            passes = max(outlook.likely_passes, outlook.batches_left / outlook.batches_in_a_pass)
            need = Need(passes, outlook.batches_left if steps else None, may_compile)
        if (repaired := repairs.of(dataset, need)) is None:
            return "the pipeline has no costly stage that is pure and not yet cached"
        twin = repaired.dataset if steps else repaired.for_whole_passes()
        run.session.set(iterator, _distributed_dataset=twin)
        run.session.callback(self._end, repairs, plan, repaired)
        # Keras calls this as each pass begins, after the user's hooks, which may write files.
        begin = functools.partial(_begin_pass, repaired)
        run.session.wrap(iterator, "_enumerate_iterator", begin)
        return None

    def _end(self, repairs: Repairs, plan: Plan | None, repaired: Repaired) -> None:
        for memo in repaired.memos:
            memo.end_pass()
        if plan:
            plan.remembered["input"] = repairs.bytes_held


def _begin_pass(repaired: Repaired, enumerate_epoch: Any) -> Any:
    for memo in repaired.memos:
        memo.begin_pass()
    return enumerate_epoch()
