"""What the clocks round a `fit` measured."""

from dataclasses import dataclass

FEWEST_STEADY_STEPS = 10


def is_a_step_hook(hook: str) -> bool:
    return "batch" in hook and "test" not in hook


@dataclass(frozen=True)
class ThroughputSummary:
    """The speed of an epoch or a whole `fit`.

    `steps` and `samples` count everything. The rate and the step times leave warm-up out, unless
    there was nothing else: then `warm_up_steps` equals `steps`.
    """

    steps: int
    samples: int
    samples_per_second: float
    step_time_ms: float
    step_time_p95_ms: float
    warm_up_steps: int
    warm_up_seconds: float


@dataclass(frozen=True)
class CallbackCost:
    """The time of one hook of one class of callback, spread over the steps."""

    name: str
    hook: str
    ms_per_step: float

    @property
    def is_in_a_step(self) -> bool:
        return is_a_step_hook(self.hook)


@dataclass(frozen=True)
class SteadyTimes:
    """Mean milliseconds a step, outside warm-up and the profiler's window.

    Attributes:
        steps: How many steps were timed. The first epoch counts only if the others are too short,
            because it also fills caches.
        call_ms: In the train function, fetching included.
        fetch_ms: The fetching; None where it happens inside the graph.
        loop_ms: In Keras's own Python, between steps.
        validation_ms: In validation, without its callbacks.
        callbacks: In the callbacks' hooks, costliest first.
        cpu_share: The part of the usable cores that the process kept busy, from 0 to 1.
        system_share: The part of that work which was the operating system's.
        loader_ms: In the code of a generator or a `PyDataset` without workers, on whichever thread.
        loader_cpu_ms: The part of that in which its thread ran, and did not wait.
    """

    steps: int
    call_ms: float
    fetch_ms: float | None
    loop_ms: float
    validation_ms: float
    callbacks: tuple[CallbackCost, ...]
    cpu_share: float
    system_share: float = 0.0
    loader_ms: float | None = None
    loader_cpu_ms: float = 0.0


@dataclass(frozen=True)
class Counts:
    """What a `fit`, or a loop of them, has done so far.

    Attributes:
        steps_left: The most that are to come. None if the length of an epoch is not known yet.
        validations: With a share for one that is running.
        validations_left: None where they keep pace with the steps.
        inferences: Calls of `predict` and `evaluate` between the calls of `fit`.
        models: How often a call had another model than the one before it, the first included.
        validation_loader_ms: As `SteadyTimes.loader_ms`, for a batch of validation.
    """

    steps: int
    epochs: int
    calls: int = 1
    steps_left: int | None = 0
    validations: float = 0
    validations_left: float | None = None
    first_validation_seconds: float = 0.0
    validation_batches: int = 0
    validation_loader_ms: float | None = None
    inferences: int = 0
    inference_batches: int = 0
    models: int = 1


@dataclass(frozen=True)
class RunSplit:
    """The parts of a whole `fit`, in seven groups that add up to it.

    Attributes:
        training: Steps that neither traced nor compiled.
        warm_up: The first step, and the first batch of validation.
        retracing: Later steps that traced or compiled.
        monitoring: The monitor's own work, most of it on the trace.
        other: Preparing, and what lies between epochs or calls.
    """

    training: float
    warm_up: float
    retracing: float
    validation: float
    callbacks: float
    monitoring: float
    other: float

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


@dataclass(frozen=True)
class Retracing:
    """The executions after the first that traced or compiled.

    Attributes:
        count: How many there were.
        steps: How many steps they ran.
        changing_shapes: Each tensor of the batch whose shape varied, as "x: (32, 5 to 60, 8)".
    """

    count: int
    steps: int
    changing_shapes: tuple[str, ...]

    @property
    def is_repeated(self) -> bool:
        """A short last batch, and a shape that is relaxed once or twice, are part of the start."""
        is_made_anew = self.steps == self.count > 1 and not self.changing_shapes
        return self.count > 3 or is_made_anew

    @property
    def is_avoidable(self) -> bool:
        """Also where it was rare, but for a size other than the batch's."""
        inner_sizes = " ".join(
            each.partition(": (")[2].partition(",")[2] for each in self.changing_shapes
        )
        return self.is_repeated or (self.count > 1 and " to " in inner_sizes)


@dataclass(frozen=True)
class TimelinePoint:
    """A stretch of steps that ends with `step`: their mean time, and the memory then."""

    step: int
    step_time_ms: float
    is_warm_up: bool
    process_bytes: int | None
