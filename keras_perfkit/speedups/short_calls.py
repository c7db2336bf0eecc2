"""Small arrays reach the model without a tf.data pipeline being built for each call and epoch."""

import functools
from typing import Any

import keras

from keras_perfkit.engine.following import follow, intercept
from keras_perfkit.engine.plan import Plan
from keras_perfkit.engine.program import Mode
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session, set_for_good
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.feeding import single_batch
from keras_perfkit.internals.keras_callbacks import ASYNC_FLAGS
from keras_perfkit.internals.keras_loops import (
    epoch_data,
    keras_fetches_in_python,
    why_the_loop_is_not_stock,
)
from keras_perfkit.internals.keras_models import runs_under_a_strategy
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.records.parts import CALL_STARTS, FIRST_BATCH

# Starting the thread on which Keras calls batch hooks takes longer than this many calls of them.
_FEW_BATCHES = 4
# What freeing a pipeline takes, over building it.
_FREEING = 0.06


class ShortCalls(Speedup):
    summary = "Feed small arrays without building a tf.data pipeline."
    serves_inference = True

    def estimate(self, forecast: Forecast) -> None:
        seconds, calls = forecast.seconds, forecast.evidence.counts.calls
        # The clocks put two things between calls: the first gap's `predict`, and freeing pipelines.
        unseen = seconds[CALL_STARTS] / max(calls - 2, 1) if calls else 0.0
        if forecast.evidence.circumstances.data_kind == "arrays":
            unseen += _FREEING * (seconds["starting calls"] + seconds["validation starts"])
            starts = ("starting calls", "between epochs", FIRST_BATCH, "validation starts")
            forecast.scale(0.04, *starts)
        seconds["between calls"] -= min(unseen, seconds["between calls"])
        forecast.scale(0.02, CALL_STARTS)

    def apply(self, session: Session, setting: bool) -> None:
        intercept(session, "predict", single_batch.predict)
        follow(session, _set_up)
        if runs_on_tensorflow():
            intercept(session, "data", _feed)

    def accelerate(self, session: Session, plan: Plan) -> None:
        self.apply(session, True)
        follow(session, functools.partial(self._report, plan))

    def _report(self, plan: Plan, run: Run) -> None:
        if run.mode == "train" and not _is_short(run):
            plan.leave_out(self.id, "the data is not a few small arrays")


def _feed(model: keras.Model, mode: Mode, epoch_iterator: Any) -> None:
    from keras_perfkit.feeding.arrays import Arrays
    from keras_perfkit.feeding.small_feed import SmallFeed

    arrays = None if why_the_loop_is_not_stock(model, mode) else Arrays.of(epoch_iterator)
    if arrays and not arrays.is_large:
        arrays.secure_from([])
        feed = SmallFeed(arrays, mode == "predict" or keras_fetches_in_python(model))
        set_for_good(epoch_iterator.data_adapter, get_tf_dataset=lambda: feed)


def _set_up(run: Run) -> None:
    if _has_few_batches(run):
        set_for_good(run.callbacks, **{ASYNC_FLAGS[run.mode]: False})
    if runs_on_tensorflow() and not (run.model.run_eagerly or runs_under_a_strategy(run.model)):
        from keras_perfkit.transforms.quick_metrics import quicken_metrics

        quicken_metrics(run)


def _has_few_batches(run: Run) -> bool:
    return 0 < (run.epoch_iterator.num_batches or 0) <= _FEW_BATCHES


def _is_short(run: Run) -> bool:
    if not runs_on_tensorflow():
        return _has_few_batches(run)
    from keras_perfkit.feeding.small_feed import SmallFeed

    return isinstance(epoch_data(run.epoch_iterator), SmallFeed)
