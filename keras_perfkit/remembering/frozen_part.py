"""Gives the features of a batch: those that are remembered, and the others computed."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_perfkit.remembering.dataflow import Part
from keras_perfkit.remembering.mixing import CheckedFunction, Witness
from keras_perfkit.remembering.probe import Function, Probe, Unremembered
from keras_perfkit.remembering.store import FeatureStore, digest_of

NO_PART = "no frozen layer with a kernel comes before all that trains or draws random numbers"
_MIXES = "the frozen layers mix the samples of a batch"


class Memory:
    """What outlasts a `compile`: for each mode, the latest part's store and function.

    Attributes:
        in_training: The part of the `fit` that is running, for its validation to borrow.
    """

    in_training: "FrozenPart | None" = None

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Hashable, FeatureStore]] = {}
        self.checked_functions: dict[Hashable, CheckedFunction] = {}

    @property
    def bytes_held(self) -> int:
        return sum(store.bytes_held for _, store in self._kept.values())

    def store_for(self, mode: str, identity: Hashable) -> FeatureStore:
        if mode not in self._kept or self._kept[mode][0] != identity:
            self.forget(mode)
            self._kept[mode] = identity, FeatureStore()
        return self._kept[mode][1]

    def forget(self, mode: str | None = None) -> None:
        self._kept = {name: each for name, each in self._kept.items() if mode not in (name, None)}
        in_use, functions = {each for each, _ in self._kept.values()}, self.checked_functions
        self.checked_functions = {key: functions[key] for key in functions.keys() & in_use}


class FrozenPart:
    """`part` may shrink with the first batch, if that shows it to mix samples."""

    def __init__(self, probe: Probe, memory: Memory, mode: str) -> None:
        self.probe, self._memory, self._mode = probe, memory, mode
        self._use(probe.flow.part(), NO_PART)
        self._has_shrunk = False
        self._weights_may_differ = True
        self.rows_computed = 0

    def _use(self, part: Part | None, why_none: str) -> None:
        if part is None:
            raise Unremembered(why_none)
        self.part, self._identity = part, self.probe.identity(part)
        self._inputs = self.probe.flow.inputs(part.features, part.checks)
        self._read_weights = self.probe.weights_reader(part)
        self._weights_may_differ = True

    @property
    def store(self) -> FeatureStore:
        return self._memory.store_for(self._mode, self._identity)

    def serves_validation(self, spec: Any) -> bool:
        """Whether a probe of the test step could find no other part, and no larger one."""
        most = max(each.products for each in self.probe.flow.calls.values())
        return self.part.products >= most and self.probe.holds_in_inference(spec)

    def expect_other_weights(self) -> None:
        """Code that could have assigned them has run."""
        self._weights_may_differ = True

    def features(self, leaves: list[Any]) -> list[np.ndarray]:
        """`leaves` are the batch's tensors, as NumPy can read them."""
        inputs = [np.asarray(leaves[number]) for number in self._inputs]
        computed = None
        if self._identity not in self._memory.checked_functions:
            computed = self._first_features(inputs)
            if computed is None:
                self._shrink(leaves)
                return self.features(leaves)
        store, checked = self.store, self._memory.checked_functions[self._identity]
        function, size = checked.function, len(inputs[0])
        if size == 1 and self.probe.is_slow_on_one_sample and checked.has_met_company:
            function, size = functools.partial(_as_a_pair, function), 2
        if not checked.suits(size):
            raise Unremembered(_MIXES)
        if (keys := store.keys_for(inputs)) is None:
            self.rows_computed += len(inputs[0])
            return computed or function(inputs)
        if self._weights_may_differ:
            self._weights_may_differ = False
            store.holds_for(digest_of(self._read_weights()))
        found = store.find(keys)
        missing = [number for number, rows in enumerate(found) if rows is None]
        self.rows_computed += len(missing)
        if len(missing) == len(keys):
            computed = computed or function(inputs)
            store.add(keys, computed)
            return computed
        if missing:
            if self.probe.compiles_each_shape or not checked.suits(max(len(missing), 2)):
                computed = [each[missing] for each in function(inputs)]
            else:
                new = [each[missing] for each in inputs]
                computed = _as_a_pair(function, new) if len(missing) == 1 else function(new)
            store.add([keys[number] for number in missing], computed)
            for number, rows in zip(missing, zip(*computed, strict=True), strict=True):
                found[number] = rows
        columns = zip(*found, strict=True)
        return [np.array(each, getattr(each[0], "dtype", object)) for each in columns]

    def _first_features(self, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        """None if the part mixes samples."""
        function = self.probe.function(self.part.features, self.part.checks)
        features = function(inputs)
        unchecked = self.probe.function(self.part.features) if self.part.checks else function
        witness = Witness([each.copy() for each in inputs], features)
        checked = CheckedFunction(function, unchecked, witness, self.probe.is_coarse)
        if not checked.suits(witness.rows, is_first=True):
            return None
        self._memory.store_for(self._mode, self._identity)
        self._memory.checked_functions[self._identity] = checked
        return features

    def _shrink(self, leaves: list[Any]) -> None:
        """To what comes before the first call that mixes."""
        if self._has_shrunk:
            raise Unremembered(_MIXES)
        self._has_shrunk, flow = True, self.probe.flow
        slots = [(call.key, 0) for call in flow.skippable if call.tensors[0] is not None]
        function = self.probe.function(slots)
        inputs = [np.asarray(leaves[number]) for number in flow.inputs(slots)]
        witness = Witness(inputs, list(map(np.asarray, function(inputs))))
        verdicts = witness.unmixed(function, witness.rows, self.probe.is_coarse)
        mixing = (key for (key, _), is_fine in zip(slots, verdicts, strict=True) if not is_fine)
        first = next(mixing, None)
        self._use(flow.part(flow.calls[first].start) if first else None, _MIXES)


def _as_a_pair(function: Function, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """oneDNN can take a hundred times as long for one image as for two."""
    return [each[:1] for each in function([each[[0, 0]] for each in inputs])]
