"""`Program`: how a model's step becomes one call, through step transforms and a runner."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import keras

from keras_perfkit.engine.observer import Logs
from keras_perfkit.engine.session import Session, kept_on, patched

Mode = Literal["train", "test", "predict"]
METHOD_OF_MODE: dict[Mode, str] = {"train": "fit", "test": "evaluate", "predict": "predict"}
Step = Callable[[Any], Any]
# A class of transform or runner, and then its arguments. Equal parts share a program's traces.
Part = tuple[Any, ...]


class Counted(NamedTuple):
    """One call of a program.

    Attributes:
        output: What Keras's function would have returned.
        input_seconds: The wait for its batches; None if no clock can tell that from the step.
        batch: One of them, if they passed through Python.
    """

    output: Any
    steps: int
    samples: int
    input_seconds: float | None = None
    batch: Any = None


class StepTransform:
    """Changes what is traced of a step, under any runner. Override what you need."""

    # Begins the warning for a `fit` whose step must not be traced again.
    when_left_out = "A speed-up steps aside"
    # If so, some steps of a run may go without it, to be timed against the others.
    changes_only_speed = False
    # If so, `evaluate` and `predict` have it too, wherever a runner of ours makes their calls.
    serves_inference = False

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def patch(self, session: Session) -> None:
        """Makes the patches that hold while the step is traced."""

    def __call__(self, step: Step, batch: Any) -> Any:
        """Stands round the step while it is traced, on each replica."""
        return step(batch)

    def begin(self, run: Any) -> None:
        """A `Run` is about to use the program, whose transforms outlive it."""

    def begin_epoch(self, first_step: int) -> None:
        pass

    def end_call(self, counted: Counted) -> None:
        """May add to the logs, in `counted.output`."""

    def end_epoch(self, logs: Logs) -> None:
        """May add to the last call's logs, from which Keras makes the epoch's."""


class TransformedStep:
    """`step` inside `transforms`, of which the first is the innermost."""

    def __init__(self, step: Step, transforms: Sequence[StepTransform]) -> None:
        for transform in transforms:
            step = functools.partial(transform, step)
        self._step, self._transforms = step, transforms
        self._session, self._replicas_inside = Session(), 0

    def __call__(self, batch: Any) -> Any:
        # Replicas take turns inside a step, so the first to come patches for all.
        self._replicas_inside += 1
        try:
            for transform in self._transforms if self._replicas_inside == 1 else ():
                transform.patch(self._session)
            return self._step(batch)
        finally:
            self._replicas_inside -= 1
            if not self._replicas_inside:
                self._session.undo()


class Runner:
    """Makes the calls of a program, with the arguments that Keras gives its own function.

    Attributes:
        transforms: Those that it needs for itself.
        seconds_fetched_ahead: The part of `input_seconds` that was spent before the call.
        fetching_since: When the wait for a batch began, while it lasts, if that is in Python.
        steps_in_xla: The most in one call, of a runner that may loop over them in XLA.
    """

    transforms: tuple[StepTransform, ...] = ()
    seconds_fetched_ahead = 0.0
    fetching_since: float | None = None
    steps_in_xla = 0

    def __init__(self, program: "Program") -> None:
        self.program, self.model = program, program.model

    def begin(self, run: Any) -> None:
        """A `Run` is about to use it. Hold none of its data past its end."""

    def check(self, data: Any) -> tuple[Any, str | None]:
        """What to make a run's first call with, and why this program would change the result."""
        return data, None

    def fallback(self) -> type["Runner"]:
        """The runner that is exact then, with no transforms."""
        return type(self)

    def begin_epoch(self) -> None:
        pass

    def __call__(self, *arguments: Any) -> Counted:
        raise NotImplementedError

    def compiled_unseen(self, counted: Counted) -> bool:
        """Whether the call compiled in a way that the backend does not count."""
        return False


class Program:
    """Takes the place of `original`, the function that Keras made for one mode of a model."""

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        original: Any,
        runner: Part,
        transforms: tuple[Part, ...] = (),
    ) -> None:
        self.model, self.mode, self.original = model, mode, original
        self.runner: Runner = runner[0](self, *runner[1:])
        self.transforms = [*(kind(model, *rest) for kind, *rest in transforms)]
        self.transforms += self.runner.transforms
        self.step: Step = getattr(model, f"{mode}_step")
        if self.transforms:
            self.step = TransformedStep(self.step, self.transforms)

    @classmethod
    def kept_for(
        cls, model: keras.Model, mode: Mode, original: Any, runner: Part, parts: tuple[Part, ...]
    ) -> "Program":
        """A later run gets the same program, and so its traces, until the next `compile`."""
        make = functools.partial(cls, model, mode, original, runner, parts)
        return kept_on(original, (id(model), runner, parts), make)

    @functools.cached_property
    def function(self) -> Any:
        """What Keras makes of the transformed step."""
        if not self.transforms:
            return self.original
        name = f"{self.mode}_function"
        with patched(self.model, **{f"{self.mode}_step": self.step, name: None}):
            getattr(self.model, f"make_{name}")()
            return getattr(self.model, name)

    def begin(self, run: Any) -> None:
        for part in (self.runner, *self.transforms):
            part.begin(run)

    def begin_epoch(self, first_step: int) -> None:
        self.runner.begin_epoch()
        for transform in self.transforms:
            transform.begin_epoch(first_step)

    def __call__(self, *arguments: Any) -> Counted:
        counted = self.runner(*arguments)
        for transform in self.transforms:
            transform.end_call(counted)
        return counted

    def end_epoch(self, logs: Logs) -> None:
        for transform in self.transforms:
            transform.end_epoch(logs)
