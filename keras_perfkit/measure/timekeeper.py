"""Runs the clocks of a `fit`, or of a loop of them, in constant memory."""

import os
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import perf_counter, process_time
from typing import Any

from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import set_for_good
from keras_perfkit.internals.keras_loops import (
    fit_locals_of,
    validation_batches,
    validation_iterator,
)
from keras_perfkit.measure.call_watch import Inferences, inferences_so_far
from keras_perfkit.measure.hook_timer import HookTimer
from keras_perfkit.measure.ledger import Ledger, Totals
from keras_perfkit.measure.loader_timer import LoaderTimer
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.records.parts import LAST_HOOKS

LAST_HOOKS_KEY = ("", LAST_HOOKS)


class _Call:
    """The timers of one running call."""

    def __init__(self, run: Run, called_at: float) -> None:
        self.run, self.called_at, self._cpu_before = run, called_at, process_time()
        self._system_before = os.times().system
        self.hooks, self._loader = run.shared(HookTimer), run.shared(LoaderTimer)
        self.validation_loader: LoaderTimer | None = None
        # Only now: a later look would keep that epoch's iterator alive, and lengthen its pause.
        self.validation_freq = fit_locals_of(run.model).get("validation_freq", 1)

    def reset_validation(self, data: Any, reset: Callable[[], None]) -> None:
        """With `validation_steps`, the last validation's iterator lives until the next begins."""
        started_at = perf_counter()
        set_for_good(data, _current_iterator=None, _epoch_iterator=None)
        self.run.seconds_paused += perf_counter() - started_at
        reset()

    @property
    def share_of_this_validation(self) -> float:
        """All of it, while its length is not known."""
        done = self.hooks.batches_of_this_validation
        return done and done / max(validation_batches(self.run.model) or 0, done)

    def unfinished(self) -> Totals:
        """The step in which an error came."""
        now, calling, fetching = perf_counter(), self.run.calling_since, self.run.fetching_since
        waiting = now - fetching if fetching else 0.0
        return {"last wait": waiting, "last call": max(now - (calling or now) - waiting, 0)}

    def totals(self) -> Totals:
        hooks, loader, validation_loader = self.hooks, self._loader, self.validation_loader
        freeing = hooks.seconds_after_validation if runs_on_tensorflow() else 0.0
        warm_up = "tracing again" if self.run.goes_on else "validation warm-up"
        return {
            "wall": perf_counter() - self.called_at,
            "cpu": process_time() - self._cpu_before,
            "system cpu": os.times().system - self._system_before,
            "loader": loader.seconds,
            "loader cpu": loader.cpu_seconds,
            "loaded": loader.batches,
            "validation": hooks.validation_seconds,
            "first validation": 0 if self.run.goes_on else hooks.first_validation_seconds,
            warm_up: hooks.validation_warm_up_seconds,
            "validations": hooks.validations + self.share_of_this_validation,
            "validation batches": hooks.validation_batches,
            "validation loader": validation_loader.seconds if validation_loader else 0,
            "validation loaded": validation_loader.batches if validation_loader else 0,
            "monitoring": self.run.observers.seconds,
            "paused": self.run.seconds_paused + freeing,
            "last pause": self.run.last_pause,
            **hooks.seconds,
        }


class Timekeeper(Observer):
    """Steps for which `is_profiling` holds are slowed by the profiler, and are kept apart."""

    job = "Timing the steps"
    can_wait = True

    def __init__(self, is_profiling: Callable[[], bool]) -> None:
        self._is_profiling = is_profiling
        self._sums: Totals = Counter()
        self._call: _Call | None = None
        self._model: Callable[[], object] = lambda: None
        self._in_hooks = self._charged_until = 0.0
        self._inferences = Inferences()
        self._epoch = self._steps_before_epoch = self._validations_before_epoch = 0
        self._epoch_is_new = True
        self._at_first_epoch: Totals | None = None
        self._at_second_epoch: Totals | None = None

    def begin_call(self, run: Run, called_at: float) -> None:
        if self._sums["calls"]:
            gap = max(called_at - self._charged_until, 0)
            self._sums.update(inferences_so_far().since(self._inferences).within(gap), wall=gap)
        self._sums["models"] += self._model() is not run.model
        self._model = weakref.ref(run.model)
        self._sums["calls"] += 1
        self._call = _Call(run, called_at)

    def note_set_up(self, seconds: float) -> None:
        """The monitor's own, which no observer has timed."""
        self._sums["monitoring"] += seconds

    def charge(self, key: object) -> float:
        """Books the time since training ended, or since the last charge, and gives it."""
        earlier, self._charged_until = self._charged_until, perf_counter()
        seconds, self._inferences = self._charged_until - earlier, inferences_so_far()
        self._sums.update({key: seconds, "wall": seconds})
        return seconds

    def steps_left(self) -> int | None:
        """Of the running call. None until the length of an epoch is known."""
        if not (call := self._call):
            return 0
        if not (epoch_steps := call.run.epoch_iterator.num_batches):
            return None
        epochs = call.run.callbacks.params["epochs"] - self._epoch
        return int(max(epochs * epoch_steps - (self._sums["steps"] - self._steps_before_epoch), 0))

    def validations_left(self) -> float:
        if not (call := self._call):
            return 0
        given = call.validation_freq
        first = self._epoch + 1 + (call.hooks.validations > self._validations_before_epoch)
        epochs = range(first, call.run.callbacks.params["epochs"] + 1)
        if isinstance(given, int):
            count = len(epochs[-first % given :: given])
        else:
            count = sum(each in epochs for each in set(given))
        return max(count - call.share_of_this_validation, 0)

    def epoch_begins(self, epoch: int) -> None:
        self._epoch, self._steps_before_epoch = epoch, self._sums["steps"]
        self._validations_before_epoch = self._call.hooks.validations if self._call else 0
        self._sums["epochs"] += 1
        if self._sums["epochs"] == 1:
            self._at_first_epoch = self._totals()
        elif self._sums["epochs"] == 2:
            self._at_second_epoch = self._totals()
        self._epoch_is_new = True

    def validation_begins(self) -> None:
        call = self._call
        if call and not call.validation_loader and (data := validation_iterator(call.run.model)):
            call.validation_loader = LoaderTimer(call.run, data)
            if runs_on_tensorflow():
                call.run.session.wrap(data, "reset", partial(call.reset_validation, data))

    def execution_ended(self, execution: Execution) -> None:
        assert self._call
        sums, steps, seconds = self._sums, len(execution.steps), execution.call_seconds
        in_hooks = sum(self._call.hooks.seconds.values()) - self._in_hooks
        is_first, self._epoch_is_new = self._epoch_is_new, False
        if execution.is_warm_up:
            kind = "retracing" if sums["steps"] else "warm-up"
        else:
            kind = "profiled" if self._is_profiling() else "opening" if is_first else "steady"
        sums["steps"] += steps
        sums["call"] += seconds
        sums[kind + " steps"] += steps
        sums[kind + " call"] += seconds
        if execution.fetch_seconds is None:
            sums["fetches in the graph"] += 1
        else:
            sums[kind + " fetch"] += execution.fetch_seconds
        # The gap before an epoch's first step is part of the change of epochs.
        if not is_first:
            # News of a step may come late, and then some of these hooks ran after it.
            in_hooks = min(in_hooks, execution.seconds - seconds)
            gap = execution.seconds - seconds - in_hooks
            sums["gap"] += gap
            sums[kind + " gap"] += gap
        self._in_hooks += in_hooks

    def fit_ended(self, error: BaseException | None) -> None:
        if error is not None and self._call:
            self._sums.update(self._call.unfinished())
        self._sums, self._call = self._totals(), None
        self._charged_until = perf_counter()

    def ledger(self) -> Ledger:
        now = self._totals()
        return Ledger(now, self._at_first_epoch or now, self._at_second_epoch or now)

    def _totals(self) -> Totals:
        totals = self._sums.copy()
        totals.update(self._call.totals() if self._call else {})
        return totals
