"""Large arrays are read where they are. Keras copies them, even from a memory map."""

import functools
from typing import Any

import keras

from keras_perfkit.engine.following import follow, intercept
from keras_perfkit.engine.plan import Plan
from keras_perfkit.engine.program import Mode
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session, set_for_good
from keras_perfkit.engine.speedup import Speedup
from keras_perfkit.feeding.late_casts import cast_each_batch, split_into_views
from keras_perfkit.feeding.sizes import is_large
from keras_perfkit.internals.keras_loops import is_array_adapter
from keras_perfkit.internals.keras_models import runs_under_a_strategy
from keras_perfkit.internals.lookup import private
from keras_perfkit.messages.checks import runs_on_tensorflow


class UncopiedArrays(Speedup):
    summary = "Read large arrays in place, and not from a copy."
    serves_inference = True

    def apply(self, session: Session, setting: bool) -> None:
        intercept(session, "split", split_into_views)
        intercept(session, "data", _feed)
        follow(session, _secure)

    def accelerate(self, session: Session, plan: Plan) -> None:
        self.apply(session, True)
        follow(session, functools.partial(self._report, plan))

    def _report(self, plan: Plan, run: Run) -> None:
        if run.mode == "train" and not _holds_large_arrays(run.model, run.epoch_iterator):
            plan.leave_out(self.id, "the data is not large arrays on one device")


def _holds_large_arrays(model: keras.Model, epoch_iterator: Any) -> bool:
    adapter = epoch_iterator.data_adapter
    if not is_array_adapter(adapter):
        return False
    if not runs_on_tensorflow():
        leaves = keras.tree.flatten(private(adapter, "_inputs"))
        return is_large(sum(getattr(each, "nbytes", 0) for each in leaves))
    from keras_perfkit.feeding.arrays import Arrays

    arrays = None if runs_under_a_strategy(model) else Arrays.of(epoch_iterator)
    return arrays is not None and arrays.is_large


def _feed(model: keras.Model, mode: Mode, epoch_iterator: Any) -> None:
    adapter = epoch_iterator.data_adapter
    if not runs_on_tensorflow():
        cast_each_batch(adapter)
    elif _holds_large_arrays(model, epoch_iterator):
        from keras_perfkit.feeding.arrays import Arrays

        arrays = Arrays.of(epoch_iterator)
        set_for_good(adapter, get_tf_dataset=arrays and arrays.streamed)


def _secure(run: Run) -> None:
    if runs_on_tensorflow() and _holds_large_arrays(run.model, run.epoch_iterator):
        from keras_perfkit.feeding.arrays import Arrays

        if arrays := Arrays.of(run.epoch_iterator):
            arrays.secure_from(run.plain_callbacks)
