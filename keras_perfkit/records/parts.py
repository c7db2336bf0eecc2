"""The parts of a `fit`, from its call to its return."""

from collections.abc import Iterable
from dataclasses import dataclass

from keras_perfkit.records.timing import RunSplit

# Paid once, however long the `fit` is.
AT_THE_START = ("preparing", "compiling", "first epoch")
# The work of the layers and the loss. "steps" is all of a step that no trace has divided.
OF_THE_MODEL = ("forward", "backward", "loss", "other ops", "steps")
IN_A_STEP = ("input", "copies", *OF_THE_MODEL, "optimizer", "metrics", "collectives", "dispatch")
OF_A_LOOP = ("starting calls", "predicting", "between calls")
KINDS = (
    *AT_THE_START,
    "retracing",
    *IN_A_STEP,
    "callback",
    "validation",
    "between epochs",
    *OF_A_LOOP,
    "monitoring",
    "rest",
)

# The names of parts of the kinds "between epochs", "first epoch" and "rest".
FIRST_BATCH, PAUSE, WAITING = "the first batch", "TensorFlow's pause", "waiting for input"
FILLING = "filling the validation's cache"
# Those of the kind "predicting", and of what an error cut short, of the kind "input" or "rest".
CALL_STARTS, CALL_BATCHES, UNFINISHED = "starting its calls", "its batches", "the unfinished step"
# The name of the part for all callbacks' last hook, which cannot be timed one by one.
LAST_HOOKS = "on_train_end"


@dataclass(frozen=True)
class Part:
    """`kind` is one of `KINDS`. A callback's `name` is like "Saver.on_epoch_end"."""

    kind: str
    seconds: float
    name: str = ""

    @property
    def label(self) -> str:
        if self.kind == "callback":
            return self.name
        return f"{self.kind}: {self.name}" if self.name else self.kind


def seconds_in(parts: Iterable[Part], *kinds: str) -> float:
    return sum((each.seconds for each in parts if each.kind in kinds), 0.0)


def in_groups(parts: tuple[Part, ...]) -> RunSplit:
    groups = {
        "training": seconds_in(parts, "first epoch", *IN_A_STEP),
        "warm_up": seconds_in(parts, "compiling"),
        "retracing": seconds_in(parts, "retracing"),
        "validation": seconds_in(parts, "validation"),
        "callbacks": seconds_in(parts, "callback"),
        "monitoring": seconds_in(parts, "monitoring"),
    }
    return RunSplit(**groups, other=max(seconds_in(parts, *KINDS) - sum(groups.values()), 0))
