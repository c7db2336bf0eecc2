"""Samples per second and step times, in constant memory."""

import math
from collections import defaultdict
from collections.abc import Callable

from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.records.timing import ThroughputSummary

# Step times within 0.5% of each other share a bucket, so a longer run needs no more memory.
_LOG_BUCKET_WIDTH = math.log(1.005)


class _Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.samples = 0
        self.seconds = 0.0
        self._steps_in_bucket: dict[int, int] = defaultdict(int)

    def add(self, execution: Execution) -> None:
        steps = len(execution.steps)
        self.steps += steps
        self.samples += execution.samples
        self.seconds += execution.seconds
        bucket = round(math.log(execution.seconds / steps) / _LOG_BUCKET_WIDTH)
        self._steps_in_bucket[bucket] += steps

    def quantile_ms(self, share: float) -> float:
        steps_left = share * self.steps
        for bucket in sorted(self._steps_in_bucket):
            steps_left -= self._steps_in_bucket[bucket]
            if steps_left <= 0:
                break
        return 1000 * math.exp(bucket * _LOG_BUCKET_WIDTH)


class _Period:
    """An epoch or a whole `fit`."""

    def __init__(self) -> None:
        self._warm_up = _Tally()
        self._profiled = _Tally()
        self._steady = _Tally()

    def add(self, execution: Execution, is_profiled: bool) -> None:
        steady = self._profiled if is_profiled else self._steady
        (self._warm_up if execution.is_warm_up else steady).add(execution)

    def summary(self) -> ThroughputSummary | None:
        tallies = (self._steady, self._profiled, self._warm_up)
        timed = next((each for each in tallies if each.steps), None)
        if timed is None:
            return None
        return ThroughputSummary(
            steps=sum(each.steps for each in tallies),
            samples=sum(each.samples for each in tallies),
            samples_per_second=timed.samples / timed.seconds,
            step_time_ms=timed.quantile_ms(0.5),
            step_time_p95_ms=timed.quantile_ms(0.95),
            warm_up_steps=self._warm_up.steps,
            warm_up_seconds=self._warm_up.seconds,
        )


class StepClock(Observer):
    """Measures each epoch and the whole `fit`, by untraced steps where there are any."""

    job = "Measuring throughput"
    can_wait = True

    def __init__(self, is_profiling: Callable[[], bool] | None = None) -> None:
        self._is_profiling = is_profiling
        self.most_steps_per_execution = 0
        self._fit = _Period()
        self._epoch = _Period()

    def summary(self) -> ThroughputSummary | None:
        return self._fit.summary()

    def epoch_begins(self, epoch: int) -> None:
        self._epoch = _Period()

    def execution_ended(self, execution: Execution) -> None:
        self.most_steps_per_execution = max(self.most_steps_per_execution, len(execution.steps))
        is_profiled = self._is_profiling is not None and self._is_profiling()
        self._fit.add(execution, is_profiled)
        self._epoch.add(execution, is_profiled)

    def epoch_logs(self) -> dict[str, float]:
        summary = self._epoch.summary()
        if summary is None:
            return {}
        logged = ("samples_per_second", "step_time_ms", "step_time_p95_ms", "warm_up_seconds")
        return {name: getattr(summary, name) for name in logged}
