"""The seconds of a whole run as they would be after some changes, and so the gain of those."""

import math
import re
from collections import defaultdict
from collections.abc import Container

from keras_perfkit.evidence import loaders
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.evidence.validation import seconds_calling_between_fits, validation_shares
from keras_perfkit.records.parts import CALL_BATCHES, FIRST_BATCH, IN_A_STEP, OF_THE_MODEL, PAUSE
from keras_perfkit.records.traces import LayerCost

# A layer at this share of the machine's matrix rate has nothing to gain from a compiler.
_NEAR_THE_LIMIT = 0.5
# That rate is measured only for a compute-bound run. Two slow cores reach this one.
_LEAST_MATRIX_RATE = 3e10
# On a CPU, a step that has waited finds its threads asleep and its caches cold. If it does little
# else, that is this share of its dispatch and ops, up to these seconds.
_COLD_SHARE, _MOST_COLD_SECONDS = 0.5, 0.003
_OPS = (*OF_THE_MODEL, "optimizer", "metrics")
_ONCE = ("preparing", "compiling")


class Forecast:
    """It begins as the run is, and each remedy scales what it would shorten.

    Attributes:
        seconds: By the part's name, or its kind if it has none. Validation has those of
            `validation_shares`, such as "validation calls".
        layers: The seconds of each traced layer, which are not in `seconds`.
        loading: The loader's own seconds. Faster steps end up waiting for them.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.steps = evidence, evidence.counts.steps * evidence.growth
        self.seconds: dict[str, float] = defaultdict(float)
        for part in evidence.parts_by_the_end:
            self.seconds[part.name or part.kind] += part.seconds
        validation = self.seconds.pop("validation", 0.0)
        for name, share in validation_shares(evidence).items():
            self.seconds[f"validation {name}"] = share * validation
        if not validation:  # Then what runs between a loop's calls stands in its place.
            calls = seconds_calling_between_fits(evidence) * evidence.growth
            self.seconds["validation calls"] = calls
            self.seconds["validation ops"] = self.seconds.pop(CALL_BATCHES, 0.0) - calls
        self.layers = self._take_layers_out()
        self._scaled: set[str] = set()
        self._layers_at_first = sum(self.layers.values())
        hooks = evidence.times.callbacks if evidence.times else ()
        self._in_a_step = {*IN_A_STEP, *(f"{c.name}.{c.hook}" for c in hooks if c.is_in_a_step)}
        self._loaded_share, self._loading_later = 1.0, 0.0
        self.loading = min(loaders.background_ms(evidence) * self.steps / 1000, self.stepping)
        self._epochs_at_first = self._in_epochs
        self._total_at_first = self.total

    @property
    def total(self) -> float:
        # A pause lasts for a random part of the epoch before it, and so shrinks with that.
        pause = self.seconds[PAUSE] * self._in_epochs / (self._epochs_at_first or 1)
        return self._in_epochs + pause + sum(self.seconds[name] for name in _ONCE)

    @property
    def _in_epochs(self) -> float:
        apart = {*self._in_a_step, *_ONCE, PAUSE}
        others = sum(s for name, s in self.seconds.items() if name not in apart)
        if self._layers_at_first:  # Validation runs the same layers.
            spared = 1 - sum(self.layers.values()) / self._layers_at_first
            others -= spared * self.seconds["validation ops"]
        loaded = max(self.stepping, self.loading)
        ready = max(self.stepping - self.seconds["input"], self._loading_later)
        return others + self._loaded_share * loaded + (1 - self._loaded_share) * ready

    @property
    def gain(self) -> float:
        return self._total_at_first / max(self.total, 1e-6)

    @property
    def mean_op_ms(self) -> float:
        trace, split = self.evidence.steady_trace, self.evidence.split
        ops = sum(each.calls for each in trace.ops) if trace else 0
        return split.compute_ms / ops if split and ops else math.inf

    def count_layers(self, kinds: str) -> int:
        return sum(bool(re.search(kinds, each.kind or "")) for each in self.layers)

    def share_of_ops(self, name: str) -> float:
        """Of the compute time."""
        trace = self.evidence.steady_trace
        return sum(op.share for op in trace.ops if name in op.name) if trace else 0.0

    def scale(self, factor: float, *names: str) -> None:
        for name in names:
            self.seconds[name] *= factor
            self._scaled.add(name)

    def scale_layers(self, kinds: str, factor: float, only: Container[str] | None = None) -> None:
        """`kinds` is a pattern for their classes, and `only` has their names."""
        for layer in self.layers:
            if re.search(kinds, layer.kind or "") and (only is None or layer.name in only):
                self.layers[layer] *= factor
                self._scaled.add(layer.name)

    def use_kernel(self, kinds: str, factor: float, only: Container[str] | None = None) -> None:
        """As `scale_layers`, for what serves float32 alone."""
        if self.evidence.circumstances.computes_in_float32:
            self.scale_layers(kinds, factor, only)

    def scale_all_ops(self, factor: float) -> None:
        """By what a kernel or a compiler would leave of them, too."""
        for name in _OPS:
            self.seconds[name] *= factor
        self.layers = {layer: factor * seconds for layer, seconds in self.layers.items()}

    def compile_ops(self, factor: float) -> None:
        """No gaps are left between them, and `factor` times their work. Kernels keep their gain."""
        trace, gaps = self.evidence.steady_trace, self.evidence.executor_ms
        if trace:
            work = trace.compute_share * trace.step_time_ms
            factor *= work / (work + gaps)
            self.scale(factor, *(each for each in _OPS if each not in self._scaled))
            rate = self.evidence.matrix_flops_per_second or _LEAST_MATRIX_RATE
            near_the_limit = _NEAR_THE_LIMIT * rate
            slow = {
                each.name for each in self.layers if (each.flops_per_second or 0) < near_the_limit
            }
            self.scale_layers("", factor, slow - self._scaled)

    def set_step_ms(self, ms: float) -> None:
        """Of its ops and their dispatch, as a trial has measured."""
        factor = ms * self.steps / 1000 / (self._in_ops + self.seconds["dispatch"])
        self.scale(factor, "dispatch", *_OPS)
        self.scale_layers("", factor)

    def load_once(self, passes: float, later_ms: float = 0.0) -> None:
        """Only the first of these passes waits for the loader. Later batches take `later_ms`."""
        self._loaded_share = 1 / max(passes, 1)
        self._loading_later = min(later_ms * self.steps / 1000, self.loading)
        self.scale(self._loaded_share, FIRST_BATCH)
        if not self.evidence.circumstances.has_gpu:
            self._warm_up((1 - self._loaded_share) * self.seconds["input"] / (self.stepping or 1))

    def load_in(self, ms: float) -> None:
        """Batches come this far apart, and a step waits only if it is shorter."""
        self.loading = ms * self.steps / 1000
        self.scale(0, "input")

    def _warm_up(self, share_spared: float) -> None:
        """That share of the steps' time was waiting, and is gone."""
        busy = self._in_ops + self.seconds["dispatch"]
        cold = min(_COLD_SHARE, _MOST_COLD_SECONDS * self.steps / (busy or 1))
        self.seconds["dispatch"] *= 1 - share_spared * cold
        self.scale_all_ops(1 - share_spared * cold)

    @property
    def _in_ops(self) -> float:
        return sum(self.layers.values()) + sum(self.seconds[name] for name in _OPS)

    @property
    def stepping(self) -> float:
        return sum(self.layers.values()) + sum(self.seconds[name] for name in self._in_a_step)

    def _take_layers_out(self) -> dict[LayerCost, float]:
        trace = self.evidence.steady_trace
        passes = ("forward", "backward")
        share = sum(each.share for each in trace.phases if each.name in passes) if trace else 0
        if not trace or not share:
            return {}
        seconds = sum(self.seconds[name] for name in passes)
        layers = {each: seconds * each.share / share for each in trace.layers}
        for name in passes:
            self.seconds[name] *= max(1 - sum(each.share for each in layers) / share, 0)
        return layers
