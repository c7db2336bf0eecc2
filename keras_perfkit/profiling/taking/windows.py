"""Decides which steps of a `fit` are traced, and stores what was captured."""

import dataclasses
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from keras_perfkit.backends.base import ProfilerBusyError
from keras_perfkit.engine.observer import Execution, Observer
from keras_perfkit.internals.keras_loops import validation_batches
from keras_perfkit.loading.collector import collector_paused
from keras_perfkit.messages.notices import warn
from keras_perfkit.profiling.outlining.outline import outline_of
from keras_perfkit.profiling.reading.activity import functions_run
from keras_perfkit.profiling.reading.analysis import analyze
from keras_perfkit.profiling.reading.events import read_planes
from keras_perfkit.profiling.reading.files import store_outline, write_trace
from keras_perfkit.profiling.reading.limits import check_size
from keras_perfkit.profiling.reading.schema import XSpace
from keras_perfkit.profiling.reading.steps import trim
from keras_perfkit.profiling.taking.profiler import SharedTrace
from keras_perfkit.profiling.taking.schedule import ADVISED_WINDOW_STEPS, Schedule
from keras_perfkit.records.traces import TraceSummary
from keras_perfkit.system.files import RunFolder
from keras_perfkit.system.remote_paths import AnyPath, as_path
from keras_perfkit.system.spares import Spares


@dataclass
class _Window:
    steps: range
    capture: SharedTrace
    holds_warm_up: bool = False
    busy_seconds: float = 0.0


class WindowTracer(Observer):
    """Traces the windows of a schedule, and fills `summaries`. `model` may be None."""

    job = "Profiling"

    def __init__(self, schedule: Schedule, folder: RunFolder, run: object, model: Any) -> None:
        self.summaries: list[TraceSummary] = []
        self._schedule = schedule
        self._folder = folder
        self.spares = Spares()
        self._run = run
        self._model = model
        self._next_start: int | None = schedule.start_step
        self._retries_left = schedule.warm_up_retries
        self._steps_done = 0
        self._has_recorded = False
        self._open: _Window | None = None
        # The steps of a window that waits for the end of a validation.
        self._paused: range | None = None
        self._closed: list[_Window] = []
        self._warned_about: set[str] = set()

    def execution_begins(self, possible_steps: range) -> None:
        start = self._next_start
        if self._open or start is None or start >= possible_steps.stop:
            return
        if self._retries_left and possible_steps.start == 0:
            # The first execution is always warm-up, and a trace of compilation is large.
            return
        start = max(start, possible_steps.start)
        paused, self._paused = self._paused, None
        steps = range(start, paused.stop if paused else start + self._schedule.num_steps)
        try:
            self._open = _Window(steps, SharedTrace.join(self, self._run, self._schedule.levels))
            if self._model is not None:
                self._open.capture.name_calls_of(self._model)
            self._open.capture.trace_python_calls()
        except ProfilerBusyError as error:
            self._warn_once("busy", f"Could not trace {_name(steps)}, because {error}.")
            self._plan_next(steps.stop)

    def execution_ended(self, execution: Execution) -> None:
        self._steps_done = execution.steps.stop
        window = self._open
        if window and self._steps_done > window.steps.start:
            window.holds_warm_up |= execution.is_warm_up
            window.busy_seconds += execution.call_seconds - (execution.fetch_seconds or 0)
            if window.busy_seconds >= self._schedule.enough_seconds:
                window.steps = window.steps[: self._steps_done - window.steps.start]
            if self._steps_done >= window.steps.stop:
                self._close(window)
        if self._closed:
            self._store_stopped()
        self.can_wait = self._next_start is None and not (self._open or self._closed)

    def validation_begins(self) -> None:
        """A trace is held in memory until it ends, so only a short validation may be in one."""
        window = self._open
        if window is None or _is_validation_short(self._model):
            return
        self._open, self._paused = None, window.steps
        self._next_start = max(self._steps_done, window.steps.start)
        window.capture.leave(self)
        if self._steps_done > window.steps.start:
            self._closed.append(window)
            if self._retries_left:
                self._retries_left -= 1
                stop = self._steps_done + self._schedule.num_steps
                self._paused = range(window.steps.start, stop)

    def fit_ended(self, error: BaseException | None) -> None:
        self.release_profiler("Training ended" if error is None else None)
        self.spares.close()
        if error is None:
            self._explain_missing_trace()

    def release_profiler(self, event: str | None) -> None:
        """Leaves every trace on disk, and warns that `event` cut an open window short."""
        window, self._open = self._open, None
        if window:
            self._closed.append(window)
        for each in self._closed:
            each.capture.stop()
        self._store_stopped()
        if self.spares:
            with self._folder.writing():
                self.spares.restore()
        steps = window.steps if window else self._paused
        if steps and self._steps_done > steps.start:
            self._plan_next(steps.stop)
            if event and self._schedule.warns_of_bad_windows:
                warn(
                    f"{event} after {self._steps_done} steps, inside the window of "
                    f"{_name(steps)}, so its trace is short."
                )

    def _explain_missing_trace(self) -> None:
        ended = f"Training ended after {self._steps_done} steps"
        start = self._schedule.start_step
        if self._steps_done <= start:
            if not self._schedule.warns_of_bad_windows:
                return
            warn(
                f"{ended}, before the window at step {start}, so nothing was traced. "
                "Lower `start_step`, or train for longer."
            )
        elif not self._has_recorded and not self._warned_about:
            warn(f"{ended}, all of them warm-up, so nothing was traced. Train for longer.")

    def _close(self, window: _Window) -> None:
        self._open = None
        self._closed.append(window)
        self._plan_next(self._steps_done)
        if window.holds_warm_up and self._retries_left:
            self._retries_left -= 1
            self._next_start = self._steps_done
        window.capture.leave(self)

    def _plan_next(self, earliest: int) -> None:
        first, period = self._schedule.start_step, self._schedule.every_n_steps
        self._next_start = None if period is None else earliest + (first - earliest) % period

    def _store_stopped(self) -> None:
        while self._closed and self._closed[0].capture.is_stopped:
            window = self._closed.pop(0)
            if self._steps_done > window.steps.start:
                self._has_recorded = True
                with collector_paused():
                    self._store(window)

    def _store(self, window: _Window) -> None:
        check_size(len(window.capture.content))
        space = XSpace.FromString(window.capture.content)
        planes = read_planes(space)
        if not trim(planes, window.steps):
            self._warn_once("empty", f"The profiler recorded nothing of {_name(window.steps)}.")
            return
        outline = None if self._model is None else outline_of(self._model, functions_run(planes))
        trace = analyze(planes, outline)
        holds_warm_up = window.holds_warm_up or trace.holds_warm_up
        if holds_warm_up and self._schedule.warns_of_bad_windows:
            self._warn_once(
                "warm-up",
                f"The trace of {_name(trace.steps)} holds warm-up (tracing or compiling), so its "
                "times are too high. Move `start_step` to a later step.",
            )
        if outline:
            store_outline(space, outline)
        path = self._write(space, trace.steps[0])
        self.summaries.append(dataclasses.replace(trace, path=path, holds_warm_up=holds_warm_up))
        self._drop_old_traces()

    def _write(self, space: Any, first_step: int) -> str | None:
        with self._folder.writing():
            content, name = space.SerializeToString(), f"step-{first_step:09d}"
            path = write_trace(content, self._folder.path, name, socket.gethostname())
            self.spares.add(as_path(path), content)
            return path
        return None

    def _drop_old_traces(self) -> None:
        kept = [(index, each.path) for index, each in enumerate(self.summaries) if each.path]
        for index, path in kept[: -self._schedule.max_traces]:
            self.summaries[index] = dataclasses.replace(self.summaries[index], path=None)
            self.spares.drop(as_path(path))
            _delete(as_path(path).parent)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_about:
            self._warned_about.add(topic)
            warn(message)


def _is_validation_short(model: Any) -> bool:
    batches = validation_batches(model)
    return batches is not None and batches <= ADVISED_WINDOW_STEPS


def _delete(folder: AnyPath) -> None:
    """XProf leaves its own files beside a trace."""
    with suppress(OSError):
        for file in folder.iterdir():
            file.unlink()
        folder.rmdir()


def _name(steps: Sequence[int]) -> str:
    return f"steps {steps[0]} to {steps[-1]}"
