"""Runs JAX's train function, which returns before its step has finished."""

import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, cast

import jax

from keras_perfkit import backends
from keras_perfkit.backends.jax import Jax
from keras_perfkit.data.shapes import samples_in
from keras_perfkit.engine.program import Counted, Runner
from keras_perfkit.engine.session import set_for_good
from keras_perfkit.internals.keras_callbacks import reads_logs_on_threads
from keras_perfkit.internals.keras_loops import as_jax_state, batches_in_stack, jax_stacks_batches
from keras_perfkit.records.traces import FETCH_EVENT


class JaxRunner(Runner):
    """Waits for the step before the current one, so that loading still overlaps with compute.

    A call then takes as long as a step does, but a fetch in it may have cost nothing. The trace,
    in which each step is waited for, tells how much of it did.
    """

    def begin(self, run: Any) -> None:
        self._backend = cast(Jax, backends.current())
        self._epochs = weakref.proxy(run.epoch_iterator)
        self._runs_ahead = reads_logs_on_threads(run.callbacks)
        self._gets_stacks = jax_stacks_batches(run.epoch_iterator)
        self._unfinished: Any = None

    def begin_epoch(self) -> None:
        self._steps_in_epoch = 0

    def __call__(self, *arguments: Any) -> Counted:
        state, iterator = arguments
        fetches = _Fetches(iterator, self._backend, self)
        logs, state = self.program.function(state, fetches)
        # Or Ctrl-C, from here until `fit` has the state, would leave the model without weights.
        set_for_good(self.model, _jax_state=as_jax_state(state))
        batches = fetches.items
        if self._gets_stacks:
            batches = [batch for stack in batches for batch in batches_in_stack(stack)]
        self._steps_in_epoch += len(batches)
        ends_epoch = self._steps_in_epoch >= (self._epochs.num_batches or float("inf"))
        may_lag = self._runs_ahead and not ends_epoch and not self._backend.is_profiling
        jax.block_until_ready(self._unfinished if may_lag else logs)
        self._unfinished = logs
        batch = next(iter(fetches.items), None)
        return Counted((logs, state), len(batches), samples_in(batches), fetches.seconds, batch)


class _Fetches:
    def __init__(self, iterator: Iterator[Any], backend: Jax, runner: Runner) -> None:
        self.items: list[Any] = []
        self.seconds = 0.0
        self._iterator = iterator
        self._backend, self._runner = backend, runner

    def __iter__(self) -> "_Fetches":
        return self

    def __next__(self) -> Any:
        started_at = self._runner.fetching_since = perf_counter()
        with self._backend.event(FETCH_EVENT):
            item = next(self._iterator)
        self.seconds += perf_counter() - started_at
        self._runner.fetching_since = None
        self.items.append(item)
        return item
