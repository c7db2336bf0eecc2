"""Tells when a `fit` is the next of a loop of short ones, which is judged as one run."""

import atexit
import sys
import threading
from dataclasses import dataclass
from traceback import walk_stack
from types import CodeType
from typing import Any

from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import kept_on
from keras_perfkit.internals.keras_loops import array_batch_size, fit_locals_of
from keras_perfkit.measure.call_watch import CallWatch, watch_inference
from keras_perfkit.monitoring.likeness import design_of, feed_of
from keras_perfkit.monitoring.reporter import Reporter

# With fewer steps a `fit` cannot be judged alone, whatever changes between the calls.
_STEPS_OF_A_VERDICT = 16
# Fewer calls that look alike may be a comparison of something that we cannot see, and longer ones
# are each worth a report.
_CALLS_KEPT_APART, _SECONDS_OF_A_BRIEF_CALL = 3, 10.0
_MOST_LOOPS = 16


@dataclass
class _Loop:
    """`codes` are held so that the ids in its key stay theirs.

    Attributes:
        repeats: The number of brief calls in a row that have had this `recipe`.
    """

    reporter: Reporter
    codes: list[CodeType]
    set_up: object
    design: object
    recipe: object
    repeats: int
    inference_watch: CallWatch | None


_loops: dict[tuple[object, ...], _Loop] = {}


class CallSite:
    """The lines from which a `fit` was called, with its `log_dir`."""

    def __init__(self, run: Run, log_dir: str) -> None:
        frames = [each for each, _ in walk_stack(sys._getframe()) if not _is_ours(each)]
        self._codes = [frame.f_code for frame in frames]
        self._key = (
            log_dir,
            threading.get_ident(),
            *((id(frame.f_code), frame.f_lineno) for frame in frames),
        )
        self._run = run
        self._inference_watch: CallWatch | None = None
        compilation = kept_on(run.model.train_function, CallSite, object)
        self._set_up = (compilation, array_batch_size(run.epoch_iterator))
        first_epoch = fit_locals_of(run.model).get("initial_epoch", 0)
        self._epochs = run.callbacks.params["epochs"] - first_epoch
        self._design = kept_on(run.model.train_function, _Loop, lambda: design_of(run.model))
        self._recipe, self._repeats = (self._epochs, self._design, feed_of(run)), 1

    def reporter_to_join(self) -> Reporter | None:
        """Workers' reports are matched call by call, and a tuner's trials by their folders."""
        loop = _loops.get(self._key)
        last = loop.reporter.last_call if loop else None
        if not loop or not last or self._run.worker or self._run.tuner_trial:
            return None
        if loop.recipe == self._recipe and last.seconds < _SECONDS_OF_A_BRIEF_CALL:
            self._repeats += loop.repeats
        steps = self._epochs * (self._run.epoch_iterator.num_batches or last.steps)
        calls, is_alike = (last[:2], (steps, self._epochs)), loop.set_up == self._set_up
        goes_on = all(steps < _STEPS_OF_A_VERDICT or (n == 1 and is_alike) for steps, n in calls)
        if not (goes_on or self._repeats > _CALLS_KEPT_APART):
            return None
        self._inference_watch = watch_inference()
        if loop.design != self._design:
            loop.reporter.note_another_design()
        return loop.reporter

    def remember(self, reporter: Reporter) -> None:
        if (earlier := _loops.pop(self._key, None)) and earlier.reporter is not reporter:
            earlier.reporter.conclude()
        _loops[self._key] = _Loop(
            reporter,
            self._codes,
            self._set_up,
            self._design,
            self._recipe,
            self._repeats,
            self._inference_watch,
        )
        if len(_loops) > _MOST_LOOPS:
            _loops.pop(next(iter(_loops))).reporter.conclude()


def has_a_loop_of_fits(log_dir: str) -> bool:
    return any(key[0] == log_dir and loop.inference_watch for key, loop in _loops.items())


@atexit.register
def _conclude_loops() -> None:
    """Nothing else tells that a loop is over."""
    for loop in list(_loops.values()):
        loop.reporter.conclude()


def _is_ours(frame: Any) -> bool:
    """Our frames and Keras's differ between calls, as wraps come and go."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("keras", "keras_perfkit")
