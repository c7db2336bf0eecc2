"""`Speedup`: all that the package knows of one way to train faster."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_perfkit.engine.following import follow
from keras_perfkit.engine.joining import check_not_fitting
from keras_perfkit.engine.plan import Plan
from keras_perfkit.engine.program import StepTransform
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import Session
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.loading.speedup_ids import ON_EVERY_BACKEND
from keras_perfkit.messages.checks import check_choice, check_model, check_tensorflow
from keras_perfkit.records.choices import Pace
from keras_perfkit.records.diagnosis import Advice


class Speedup:
    """Each file of `speedups/` has one subclass. Only `summary` and `apply` are required.

    Other backends than TensorFlow have it only if its id is in `ON_EVERY_BACKEND`.

    Attributes:
        summary: Its line of advice, as a command.
        side_effect: What it changes besides the speed, as a sentence. With None, the differential
            suite holds it to plain Keras, and `accelerate` may turn it on.
        changes_learning: Whether it changes what is learnt, beyond what another seed would.
        serves_inference: Whether `accelerate` should bring it to `evaluate` and `predict`, for
            which `why_not` may be asked of a model that is not compiled.
        is_missed: Whether the summary of `accelerate` says why it is left out.
        default: The setting when none is given.
    """

    summary: str
    side_effect: str | None = None
    changes_learning = False
    serves_inference = False
    is_missed = False
    default: Any = True

    @property
    def id(self) -> str:
        """The name of its file. Tuner folders and reports store it."""
        return type(self).__module__.rpartition(".")[2]

    def why_not(self, model: keras.Model) -> str | None:
        """Why it can gain nothing on this compiled model. `apply` does not ask."""
        return None

    def apply(self, session: Session, setting: Any) -> None:
        """Puts it in force on `session.model`, with no patch but through `session`."""
        raise NotImplementedError

    def accelerate(self, session: Session, plan: Plan) -> None:
        """As `apply`, for `kp.accelerate`. It counts as on, unless it tells `plan` otherwise."""
        self.apply(session, self.default)

    def estimate(self, forecast: Forecast) -> None:
        """Changes the forecast of a measured run to what it would be with this."""

    def advise(self, evidence: Evidence) -> Iterator[Advice]:
        """Asked of one with a side effect. The others are advised together, as `accelerate`."""
        forecast = Forecast(evidence)
        self.estimate(forecast)
        if forecast.gain > 1:
            yield self.advice(forecast.gain, self.default)

    def advice(self, gain: float | None, setting: Any) -> Advice:
        return Advice(
            self.summary,
            self.code(setting),
            gain,
            remedies={self.id: setting},
            side_effect=self.side_effect,
            changes_learning=self.changes_learning,
        )

    def code(self, setting: Any) -> str:
        """The user's line for it."""
        argument = "" if setting is self.default else f", {setting!r}"
        return f'kp.speedups.apply(model, "{self.id}"{argument})'

    def settings_to_try(self, model: keras.Model) -> Sequence[Any]:
        """Truth values, positive integers or names. The tuner searches those of the process."""
        return [self.default]

    def condition(self, setting: Any) -> tuple[str, bool] | None:
        """Another speed-up, and whether `accelerate` must have it on or off for this one."""
        return None

    def checked(self, model: keras.Model, setting: Any) -> Any:
        """Raises if the user may not ask for this, before anything has changed."""
        return check_choice("setting", setting, (self.default, *self.settings_to_try(model)))

    def use(self, model: keras.Model, setting: Any) -> None:
        """In place of any earlier setting, until its session is undone."""
        self.check_caller(model)
        session = Session.open(model, self.id, self.checked(model, setting))
        try:
            self.apply(session, session.setting)
        except BaseException:
            session.undo()
            raise

    def check_caller(self, model: keras.Model) -> None:
        if self.id not in ON_EVERY_BACKEND:
            check_tensorflow(f"`{self.id}`")
        check_model(model, f"`{self.id}`")
        check_not_fitting(model, f"`{self.id}`")


class TransformSpeedup(Speedup):
    """One that is a single step transform, and changes only the speed."""

    transform: type[StepTransform]

    def apply(self, session: Session, setting: bool) -> None:
        follow(session, self._set_up)

    def accelerate(self, session: Session, plan: Plan) -> None:
        follow(session, functools.partial(plan.transform_step, self.id, kind=self.transform))

    def _set_up(self, run: Run) -> None:
        if not self.why_not(run.model):
            run.transform_step(self.transform)


class ProcessSetting(Speedup):
    """One that `kp.configure` sets, by the keyword `argument`, before any model is built.

    The tuner asks its `why_not` and `settings_to_try` then too, with None for the model.
    """

    argument: str

    def worth_a_run(self, pace: Pace, runs: int) -> Any:
        """A setting to try in the next run of a command that has had `runs` so far, or None."""
        return None

    def code(self, setting: Any) -> str:
        return f"kp.configure({self.argument}={setting!r})".replace("'", '"')

    def checked(self, model: keras.Model, setting: Any) -> Any:
        raise ValueError(
            f"{self.id!r} is a setting of the process, not of a model. Begin the program with "
            f"`{self.code(setting)}`."
        )
