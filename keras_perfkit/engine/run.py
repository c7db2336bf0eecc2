"""`Run`: one call of `fit`, `evaluate` or `predict`, and what we add to it."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import keras

from keras_perfkit import backends
from keras_perfkit.engine.csv_columns import keep_columns
from keras_perfkit.engine.observer import Execution, Logs, Observer, Observers
from keras_perfkit.engine.program import Counted, Mode, Part, Program, Runner, StepTransform
from keras_perfkit.engine.runners import runner_for
from keras_perfkit.engine.session import Session
from keras_perfkit.engine.workers import worker_of
from keras_perfkit.internals.keras_loops import epoch_data
from keras_perfkit.internals.tf_runtime import free_iterator
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.messages.notices import warn

T = TypeVar("T")


class Run:
    """Leaves Keras alone until it is given an observer, a step transform or a runner.

    It then stands round the whole callback list, so it can add to the logs before any callback
    reads them, and sends each call of Keras's function to a `Program`. The model is changed only
    from a batch's begin hook to that call, so callbacks that save or run it find it as it is.

    Attributes:
        session: Undone when the run ends, however it does.
        speedups: The ids of those that callbacks or `accelerate` have brought to this run.
        options: The keyword arguments of the call, where a session has wrapped it.
        why_no_transforms: Why the step had to run without its transforms, if it did.
        goes_on: It is a later call in a loop of `fit`s, so its first step need not be warm-up.
        seconds_paused: What `fit` has spent so far on freeing the iterators of past epochs.
        last_pause: Likewise on that of the last epoch, once an observed `fit` has ended.
        calling_since: When the observed call of the train function began, while it runs.
    """

    program: Program

    def __init__(
        self, model: keras.Model, mode: Mode, data: Any, epoch_iterator: Any, callbacks: Any
    ) -> None:
        self.model, self.mode, self.data = model, mode, data
        self.epoch_iterator, self.callbacks = epoch_iterator, callbacks
        self.plain_callbacks: list[Any] = callbacks.callbacks
        self.session, self.observers = Session(model), Observers()
        self.worker = worker_of(model.distribute_strategy) if runs_on_tensorflow() else None
        self.options: dict[str, Any] = {}
        self.speedups: set[str] = set()
        self.why_no_transforms: str | None = None
        self._unasked_for: set[type[StepTransform]] = set()
        self.transforms: tuple[Part, ...] = ()
        self.goes_on = False
        self.calling_since: float | None = None
        self.seconds_paused = self.last_pause = self._resumed_at = 0.0
        self._backend = backends.current()
        self._runner: Part | None = None
        self._shared: dict[Any, Any] = {}
        self._our_log_keys: set[str] = set()
        self._function = self._iterator = self._last_logs = None
        self._step = 0
        self._is_intercepting = self._is_observed = self._has_ended = False
        self._epoch_is_new = True

    def observe(self, observer: Observer) -> None:
        self._backend.compilations_in_this_thread()  # If this must fail, then not inside a step.
        self._intercept_calls()
        if not self._is_observed:
            self._is_observed = True
            for callback in self.plain_callbacks:
                if isinstance(callback, keras.callbacks.CSVLogger):
                    keep_columns(self.session, callback, self._our_log_keys)
            notify = functools.partial(self.observers.notify, "validation_goes_on")
            self.before_hook("on_test_batch_begin", notify)
        self.observers.add(observer)

    def transform_step(self, kind: type[StepTransform], *arguments: Any) -> None:
        """Has a `fit` train through `kind(model, *arguments)`. The arguments must be hashable."""
        if self.mode != "train" and not kind.serves_inference:
            return
        if self.mode == "train" and not self.transforms:
            self._intercept_calls()
            self.session.wrap(self.epoch_iterator, "catch_stop_iteration", self._ending_the_epoch)
        others = (each for each in self.transforms if each[0] is not kind)
        self.transforms = (*others, (kind, *arguments))

    def offer_transform(self, kind: type[StepTransform]) -> None:
        """As `transform_step`, with no warning if it must be left out."""
        self._unasked_for.add(kind)
        self.transform_step(kind)

    def use_runner(self, kind: type[Runner], *arguments: Any) -> None:
        self._intercept_calls()
        self._runner = (kind, *arguments)

    def shared(self, make: Callable[["Run"], T]) -> T:
        """`make(run)`, once for all who ask."""
        if make not in self._shared:
            self._shared[make] = make(self)
        made: T = self._shared[make]
        return made

    def before_hook(self, hook: str, action: Callable[[], object]) -> None:
        def call(own: Any, /, *args: Any, **kwargs: Any) -> None:
            action()
            own(*args, **kwargs)

        self.session.wrap(self.callbacks, hook, call)

    def after_hook(self, hook: str, action: Callable[[], object]) -> None:
        def call(own: Any, /, *args: Any, **kwargs: Any) -> None:
            own(*args, **kwargs)
            action()

        self.session.wrap(self.callbacks, hook, call)

    def end(self, error: BaseException | None) -> None:
        self._end_before(lambda: None, error)

    def _end_before(self, last_hooks: Callable[[], object], error: BaseException | None) -> None:
        if self._has_ended:
            last_hooks()
            return
        self._has_ended, self._iterator = True, None
        self.session.undo()
        self.observers.notify("fit_ended", error)
        self._end_steps()
        try:
            last_hooks()
        finally:
            self.observers.notify("fit_returns")

    @property
    def has_a_runner(self) -> bool:
        return self._runner is not None

    @property
    def fetching_since(self) -> float | None:
        """When the wait for a training batch began, while that lasts and is seen."""
        return self.program.runner.fetching_since if self._function else None

    @property
    def batch_spec(self) -> Any:
        data = epoch_data(self.epoch_iterator) if runs_on_tensorflow() else None
        return getattr(data, "element_spec", ())

    @property
    def tuner_trial(self) -> str | None:
        """The id of the keras-tuner trial that this run is."""
        of_tuners = (
            each for each in self.plain_callbacks if type(each).__name__ == "TunerCallback"
        )
        return next((each.trial.trial_id for each in of_tuners), None)

    @property
    def is_chief(self) -> bool:
        return self.worker is None or self.worker.is_chief

    def _intercept_calls(self) -> None:
        if self._is_intercepting:
            return
        self._is_intercepting = True
        intercept = self.session.wrap_on_demand(self.model, f"{self.mode}_function", self._call)
        self.after_hook(f"on_{self.mode}_batch_begin", intercept)
        if self.mode == "train":
            self.session.wrap(self.callbacks, "on_epoch_begin", self._begin_epoch)
            self.session.wrap(self.callbacks, "on_epoch_end", self._end_epoch)
            self.before_hook("on_test_begin", self._begin_validation)
            self.session.wrap(self.callbacks, "on_train_end", self._end_training)

    def _end_training(self, own: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._is_observed and runs_on_tensorflow():
            # Or the last pause would come as `fit` returns, when no clock of ours runs.
            started_at = perf_counter()
            free_iterator(self._iterator)
            self.last_pause = perf_counter() - started_at
        self._end_before(functools.partial(own, *args, **kwargs), None)

    def _begin_epoch(self, own: Any, epoch: int, logs: Logs | None = None) -> None:
        own(epoch, logs)
        self.observers.notify("epoch_begins", epoch)
        self._epoch_is_new, self._resumed_at = True, perf_counter()

    def _begin_validation(self) -> None:
        self._end_steps()
        self.observers.notify("validation_begins")

    def _end_steps(self) -> None:
        """The last fetch may have found the data's end, and so never have returned."""
        self.calling_since = None
        if self._function:
            self.program.runner.fetching_since = None

    def _end_epoch(self, own: Any, epoch: int, logs: Logs) -> None:
        self._end_steps()
        for values in self.observers.notify("epoch_logs"):
            self._our_log_keys.update(values.keys() - logs.keys())
            logs.update(values)
        own(epoch, logs)

    def _ending_the_epoch(self, round_the_batches: Any) -> Session:
        """Keras leaves this context just before it makes the epoch's logs from the last step's."""
        context = Session()
        context.enter_context(round_the_batches())
        context.callback(self._complete_last_logs)
        return context

    def _complete_last_logs(self) -> None:
        logs, self._last_logs = self._last_logs, None
        if logs is not None:
            self.program.end_epoch(logs)

    def _call(self, function: Any, *arguments: Any) -> Any:
        if self.mode != "train":
            return self._run_program(function, *arguments).output
        if self._epoch_is_new and runs_on_tensorflow():
            self._free_the_last_iterator(arguments[-1])
        # Timing a call that nobody follows would cost a fused one over 1%.
        if not self.observers.follow_executions:
            return self._run_marked(function, arguments).output
        output = self._run_observed(function, arguments)
        self._resumed_at = perf_counter()
        return output

    def _free_the_last_iterator(self, data: Any) -> None:
        """Keras has just let go of it. The pause comes at random, so it is no part of a step."""
        started_at = perf_counter()
        self._iterator = None if self._runner else data
        pause = perf_counter() - started_at
        self.seconds_paused += pause
        self._resumed_at += pause

    def _run_observed(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        backend, first_step = self._backend, self._step
        seconds_before = perf_counter() - self._resumed_at
        if not self.observers.can_wait:
            most = int(getattr(arguments[-1], "limit", self.model.steps_per_execution))
            self.observers.notify("execution_begins", range(first_step, first_step + most))

        started_at, compiled_before = perf_counter(), backend.compilations_in_this_thread()
        self.calling_since = started_at
        counted = self._run_marked(function, arguments)
        call_seconds, runner = perf_counter() - started_at, self.program.runner
        self.calling_since = None

        if counted.steps:
            has_compiled = backend.compilations_in_this_thread() != compiled_before
            is_first = first_step == 0 and not self.goes_on
            is_warm_up = runner.compiled_unseen(counted) or has_compiled or is_first
            execution = Execution(
                range(first_step, self._step),
                counted.samples,
                seconds_before + call_seconds,
                is_warm_up,
                call_seconds + runner.seconds_fetched_ahead,
                counted.input_seconds,
                counted.batch if is_warm_up else None,
            )
            self.observers.end_execution(execution)
        return counted.output

    def _run_marked(self, function: Any, arguments: tuple[Any, ...]) -> Counted:
        with self._backend.step_marker(self._step) as marker:
            counted = self._run_program(function, *arguments)
            self._backend.count_steps(marker, counted.steps, counted.samples)
        self._step += counted.steps
        self._last_logs = counted.output if self.transforms else None
        return counted

    def _run_program(self, function: Any, *arguments: Any) -> Counted:
        # A callback may compile the model again in the middle of a run.
        if function is not self._function:
            arguments = (*arguments[:-1], self._choose_program(function, arguments[-1]))
            self._function, self._epoch_is_new = function, True
        if self._epoch_is_new:
            self._epoch_is_new = False
            self.program.begin_epoch(self._step)
        return self.program(*arguments)

    def _choose_program(self, function: Any, data: Any) -> Any:
        """Gives what to call it with, since choosing may have taken the first batch."""
        runner = self._runner or (runner_for(self.model, data),)
        self.program = Program.kept_for(self.model, self.mode, function, runner, self.transforms)
        self.program.begin(self)
        data, reason = self.program.runner.check(data)
        if reason:
            self.why_no_transforms = reason
            for kind, *_ in self.transforms:
                if kind not in self._unasked_for:
                    warn(f"{kind.when_left_out}, because {reason}.")
            fallback = (self.program.runner.fallback(),)
            self.program = Program.kept_for(self.model, self.mode, function, fallback, ())
            self.program.begin(self)
        return data
