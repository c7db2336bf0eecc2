"""How a `fit` was set up."""

import math
from dataclasses import dataclass
from typing import Literal

from keras_perfkit.records.findings import Finding

DataKind = Literal["arrays", "tf.data", "PyDataset", "DataLoader", "generator"]


@dataclass(frozen=True, kw_only=True)
class Validation:
    """`fit`'s `validation_data`.

    Attributes:
        batch_size: None if it is not known.
        may_grow: Larger batches can be had, and give the same logs.
        may_cache: It is read to its end, and is a `PyDataset` or a pipeline that loads.
        may_differ: Another pass may give other batches.
        has_a_costly_map: As that of `Circumstances`.
        fills_a_cache: Its first pass does, with what it loads.
    """

    data_kind: DataKind = "arrays"
    batch_size: int | None = None
    may_grow: bool = False
    may_cache: bool = False
    may_differ: bool = False
    has_a_costly_map: bool = False
    fills_a_cache: bool = False
    is_every_epoch: bool = True


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """How the `fit` was set up, which decides what advice can apply.

    Attributes:
        may_cache: The pipeline loads, and has no cache, endless source or random numbers.
        cache_goes_before: The first stage that shuffles or repeats.
        may_add_workers: A loader that is indexed has none.
        may_keep_workers: An indexed `DataLoader` starts its workers anew in each epoch.
        has_a_preprocessor: The model is a KerasHub task, which adds that to the pipeline.
        has_a_costly_map: The pipeline has a pure stage that is worth remembering, and no cache.
        lookups_in_a_step: Those that would take the place of that stage.
        samples: Those of a pipeline whose epoch is not one pass over them, if that is known.
        variables: The number of trainable ones.
        has_one_design: A loop's models are all built and compiled alike.
        computes_in_float32: Most of the layers with weights do.
        has_a_frozen_part: Frozen layers may be given the same samples in each epoch.
        is_mirrored: A strategy of TensorFlow's has several replicas, all in this process.
        findings: The audit's.
        steering_callbacks: The names of those that may change what is learnt or kept.
        on_offer: The ids of the speed-ups that are not in use, nor ruled out by the model.
        is_fused: Its steps run in the loops of `fuse_steps`.
        may_repeat_steps: The train function is Keras's own graph, on one device.
        draws_seeded_numbers: The step draws from a seeded `tf.random`, which rules out fusing.
        batch_callbacks: The names of the callbacks that act on some batches.
        unknown_callbacks: Those of them that do not say on which.
        steps_between_callbacks: The mean length of the calls that they would leave fused steps.
    """

    backend: str = "TensorFlow"
    data_kind: DataKind = "tf.data"
    has_cache: bool = False
    loads_before_a_cache: bool = False
    maps_after_a_cache: bool = False
    may_cache: bool = True
    cache_goes_before: str | None = None
    may_add_workers: bool = False
    may_keep_workers: bool = False
    pipeline_calls_python: bool = False
    has_a_preprocessor: bool = False
    has_a_costly_map: bool = False
    lookups_in_a_step: int = 0
    samples: int | None = None
    variables: int = 0
    has_one_design: bool = True
    computes_in_float32: bool = True
    has_a_frozen_part: bool = False
    batch_size: int | None = None
    validation: Validation | None = None
    is_accelerated: bool = False
    uses_onednn: bool = False
    is_fused: bool = False
    on_offer: frozenset[str] = frozenset()
    convolves_on_cpu: bool = False
    may_repeat_steps: bool = False
    may_be_traced: bool = True
    uses_xla: bool = False
    runs_eagerly: bool = False
    has_gpu: bool = False
    is_mirrored: bool = False
    cores: int = 2
    shapes_may_vary: bool = False
    epoch_steps: int | None = None
    has_steps_per_epoch: bool = False
    findings: tuple[Finding, ...] = ()
    steering_callbacks: tuple[str, ...] = ()
    draws_seeded_numbers: bool = False
    batch_callbacks: tuple[str, ...] = ()
    unknown_callbacks: tuple[str, ...] = ()
    steps_between_callbacks: float = math.inf

    @property
    def rules_broken(self) -> set[str]:
        return {each.rule for each in self.findings}

    @property
    def is_tensorflow(self) -> bool:
        return self.backend == "TensorFlow"

    @property
    def is_untraced_worker(self) -> bool:
        return self.is_tensorflow and not self.may_be_traced

    @property
    def may_fuse(self) -> bool:
        """On a CPU, a loop over convolutions is no faster than single calls."""
        is_ruled_out = self.convolves_on_cpu or self.draws_seeded_numbers
        return "fuse_steps" in self.on_offer and not is_ruled_out
