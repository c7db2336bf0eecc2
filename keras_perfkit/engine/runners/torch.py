"""Runs PyTorch's train function, whose batches `fit` fetches between the callbacks' hooks."""

from time import perf_counter
from typing import Any, cast

import torch

from keras_perfkit import backends
from keras_perfkit.backends.torch import Torch
from keras_perfkit.data.shapes import samples_in
from keras_perfkit.engine.program import Counted, Runner
from keras_perfkit.records.traces import FETCHED_AHEAD_STAT


class TorchRunner(Runner):
    def begin(self, run: Any) -> None:
        self._backend = cast(Torch, backends.current())
        self.seconds_fetched_ahead = 0.0
        for hook in ("on_epoch_begin", "on_train_batch_end"):
            run.after_hook(hook, self._fetch_begins)
        run.before_hook("on_train_batch_begin", self._fetch_ended)

    def __call__(self, *arguments: Any) -> Counted:
        (batches,) = arguments
        self._backend.add_to_step(**{FETCHED_AHEAD_STAT: round(self.seconds_fetched_ahead * 1e9)})
        logs = self.program.function(batches)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Or the step's kernels would be charged to the next fetch.
        samples = samples_in(batches)
        return Counted(logs, len(batches), samples, self.seconds_fetched_ahead, batches[0])

    def _fetch_begins(self) -> None:
        self.fetching_since = perf_counter()

    def _fetch_ended(self) -> None:
        since, self.fetching_since = self.fetching_since, None
        self.seconds_fetched_ahead = perf_counter() - since if since else 0.0
