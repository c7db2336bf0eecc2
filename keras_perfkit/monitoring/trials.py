"""Chooses the trial that would sharpen a finished `fit`'s headroom, and runs it."""

import dataclasses
from typing import Any, Literal

from keras_perfkit._notices import describe, warn
from keras_perfkit.monitoring.circumstances import batch_spec
from keras_perfkit.report.evidence import Evidence
from keras_perfkit.report.verdict import diagnose
from keras_perfkit.training.batch_watch import BatchWatch
from keras_perfkit.training.fit_run import FitRun

# A fused trial runs a few hundred steps. Longer steps also lose little by following a wait.
_LONGEST_STEP_TRIED_MS = 25.0
# A machine's speed drifts, so a longer trial is a better one, and a longer `fit` can afford it.
_TRIALS_SHARE_OF_THE_FIT = 0.05
_TRIAL_SECONDS = (0.25, 2.0)


def with_a_trial(evidence: Evidence, run: FitRun, batches: BatchWatch) -> Evidence:
    kind = _trial_worth_running(evidence)
    if kind is None:
        return evidence
    # Padding makes every batch as large as the largest.
    batch = batches.largest_batch if kind == "padded" else batches.first_batch
    is_python_loader = evidence.circumstances.data_kind in ("PyDataset", "generator")
    # The advice for a slow loader replaces it, or counts the cost of its workers apart.
    keeps_loader = diagnose(evidence).verdict != "input-bound"
    shortest, longest = _TRIAL_SECONDS
    seconds = min(max(_TRIALS_SHARE_OF_THE_FIT * evidence.run.total, shortest), longest)
    is_from_python = is_python_loader and keeps_loader
    ms = _step_ms(run, batch, batches.batch_size, kind == "fused", is_from_python, seconds)
    if kind == "fused":
        return dataclasses.replace(evidence, fused_step_ms=ms)
    return dataclasses.replace(evidence, plain_step_ms=ms)


def _trial_worth_running(evidence: Evidence) -> Literal["fused", "plain", "padded"] | None:
    setup, split, trace = evidence.circumstances, evidence.split, evidence.trace
    # A trial costs about one warm-up, which should not be the most of a short run.
    is_short = evidence.run.total < 2 * evidence.run.warm_up + evidence.run.monitoring
    if is_short:
        return None
    verdict, _, _, advice = diagnose(evidence)
    if verdict == "retracing":
        is_quick = trace and trace.compute_share * trace.step_time_ms <= _LONGEST_STEP_TRIED_MS
        may_pad = evidence.retracing.changing_shapes and setup.may_repeat_steps
        return "padded" if is_quick and may_pad else None
    if not split or split.compute_ms + split.overhead_ms > _LONGEST_STEP_TRIED_MS:
        return None
    leads_with_fusing = verdict == "input-bound" and advice and "fuse_steps" in advice[0].code
    if setup.may_fuse and (verdict == "overhead-bound" or leads_with_fusing):
        return "fused"
    is_waiting = verdict in ("input-bound", "callback-bound")
    return "plain" if is_waiting and setup.may_repeat_steps else None


def _step_ms(
    run: FitRun, batch: Any, batch_size: int, is_fused: bool, is_from_python: bool, seconds: float
) -> float | None:
    from keras_perfkit.fusion import trial

    if batch is None:
        batch = trial.batch_of_zeros(batch_spec(run), batch_size)
    time_step = trial.time_fused_step if is_fused else trial.time_plain_step
    try:
        if batch is None:
            return None
        return time_step(run.model, run.epoch_iterator, batch, is_from_python, seconds)
    except Exception as error:
        what = "`fuse_steps`" if is_fused else "steps on a ready batch"
        warn(f"Trying {what} failed ({describe(error)}), so its gain is an estimate.")
        return None
