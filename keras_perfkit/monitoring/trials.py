"""Chooses the trial that would sharpen a finished `fit`'s headroom, and runs it."""

import dataclasses
from typing import Literal

from keras_perfkit._notices import describe, warn
from keras_perfkit.monitoring.circumstances import batch_spec
from keras_perfkit.report.evidence import Evidence
from keras_perfkit.report.verdict import diagnose
from keras_perfkit.training.batch_watch import BatchWatch
from keras_perfkit.training.fit_run import FitRun

# A fused trial runs a few hundred steps. Longer steps also lose little by following a wait.
_LONGEST_STEP_TRIED_MS = 25.0


def with_a_trial(evidence: Evidence, run: FitRun, batches: BatchWatch) -> Evidence:
    kind = _trial_worth_running(evidence)
    if kind is None:
        return evidence
    ms = _step_ms(run, batches, is_fused=kind == "fused")
    if kind == "fused":
        return dataclasses.replace(evidence, fused_step_ms=ms)
    return dataclasses.replace(evidence, plain_step_ms=ms)


def _trial_worth_running(evidence: Evidence) -> Literal["fused", "plain"] | None:
    setup, split = evidence.circumstances, evidence.split
    # A trial costs about one warm-up, which should not be the most of a short run.
    is_short = evidence.run.total < 2 * evidence.run.warm_up + evidence.run.monitoring
    if is_short or not split or split.compute_ms + split.overhead_ms > _LONGEST_STEP_TRIED_MS:
        return None
    verdict = diagnose(evidence).verdict
    if verdict == "overhead-bound" and setup.may_fuse:
        return "fused"
    is_waiting = verdict in ("input-bound", "callback-bound")
    return "plain" if is_waiting and setup.may_repeat_steps else None


def _step_ms(run: FitRun, batches: BatchWatch, is_fused: bool) -> float | None:
    from keras_perfkit.fusion import trial

    batch = batches.first_batch
    if batch is None:
        batch = trial.batch_of_zeros(batch_spec(run), batches.batch_size)
    time_step = trial.time_fused_step if is_fused else trial.time_plain_step
    try:
        return None if batch is None else time_step(run.model, run.epoch_iterator, batch)
    except Exception as error:
        what = "`fuse_steps`" if is_fused else "steps with no wait"
        warn(f"Trying {what} failed ({describe(error)}), so its gain is an estimate.")
        return None
