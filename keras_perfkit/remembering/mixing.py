"""Tells by experiment whether a sample's features depend on the others in its batch."""

from typing import Any, NamedTuple

import numpy as np

from keras_perfkit.remembering.probe import Function

# Of the largest feature. Kernels round differently at another place in a batch.
_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 3e-2
# Neighbours this much larger show a mixing that ordinary ones might hide, such as a maximum.
_LOUDNESS = 64


class Witness(NamedTuple):
    """A real batch, and what a function gave for it."""

    inputs: list[np.ndarray]
    features: list[np.ndarray]

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def unmixed(self, function: Function, size: int, is_coarse: bool) -> list[bool]:
        """For each feature, whether some samples get the same in another batch of `size`."""
        verdicts = self._among(self.inputs, function, size, is_coarse)
        if size == self.rows and any(each.dtype.kind in "iu" for each in self.inputs):
            # Whole numbers cannot be made louder, so the samples are made quieter.
            inputs = [each // 2 if each.dtype.kind in "iu" else each for each in self.inputs]
            quiet = Witness(inputs, list(map(np.asarray, function(inputs))))
            others = quiet._among(self.inputs, function, size, is_coarse)
            verdicts = list(map(all, zip(verdicts, others, strict=True)))
        return verdicts

    def _among(
        self, others: list[np.ndarray], function: Function, size: int, is_coarse: bool
    ) -> list[bool]:
        kept = np.arange(min(max(size // 2, 1), self.rows))
        pairs = zip(others, self.inputs, strict=True)
        company = [np.concatenate([_others(x, size - len(kept)), own[kept]]) for x, own in pairs]
        return [
            expected.shape[:1] == (self.rows,)
            and again.shape[:1] == (size,)
            and _is_close(again[-len(kept) :], expected[kept], is_coarse)
            for again, expected in zip(
                map(np.asarray, function(company)), self.features, strict=True
            )
        ]


def _others(samples: np.ndarray, count: int) -> Any:
    if samples.dtype.kind != "f":
        # Whole numbers may be indices, which a layer would refuse out of their range.
        others = samples[np.full(count, -1)]
        others[1::2] = b"" if samples.dtype == object else 0
        return others
    others = samples[np.arange(-1, -count - 1, -1) % len(samples)] * _LOUDNESS + 1
    others[1::2] *= -1
    return others


def _is_close(ours: np.ndarray, expected: np.ndarray, is_coarse: bool) -> bool:
    if ours.shape != expected.shape or expected.dtype.kind in "iubO":
        return np.array_equal(ours, expected)
    tolerance = _COARSE_TOLERANCE if is_coarse or expected.dtype.itemsize < 4 else _TOLERANCE
    ours, expected = np.asarray(ours, float), np.asarray(expected, float)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(ours, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


class CheckedFunction:
    """Holds its witness until a batch of a second size has shown that the size does not count.

    Args:
        unchecked: The same function without the user's checks, which made-up samples may fail.
    """

    def __init__(
        self, function: Function, unchecked: Function, witness: Witness, is_coarse: bool
    ) -> None:
        self.function, self._unchecked, self._is_coarse = function, unchecked, is_coarse
        self._witness: Witness | None = witness

    @property
    def has_met_company(self) -> bool:
        """A first batch of one sample shows nothing of mixing."""
        return self._witness is None or self._witness.rows > 1

    def suits(self, size: int, is_first: bool = False) -> bool:
        witness = self._witness
        if witness is None or (size == witness.rows and not is_first):
            return True
        if not all(witness.unmixed(self._unchecked, size, self._is_coarse)):
            return False
        self._witness = witness if size == witness.rows else None
        return True
