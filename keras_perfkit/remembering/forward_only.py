"""What JAX and PyTorch share: the part is found in the forward pass, on each new kind of batch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from keras_perfkit.engine.program import Program
from keras_perfkit.engine.run import Run
from keras_perfkit.internals.keras_models import is_stock, takes_training
from keras_perfkit.remembering.dataflow import Part
from keras_perfkit.remembering.frozen_part import FrozenPart
from keras_perfkit.remembering.layer_calls import (
    Backend,
    CallKey,
    Slot,
    handling_calls,
    with_masks,
)
from keras_perfkit.remembering.probe import Probe, Unremembered, settings_of
from keras_perfkit.remembering.runner import FeatureRunner, Finding


def why_not(run: Run) -> str | None:
    model, mode = run.model, run.mode
    names = (f"{mode}_step", f"{mode}_function", "compute_loss", "compute_metrics")
    for name in (*names, "compute_loss_and_updates"):
        if hasattr(model, name) and not is_stock(getattr(model, name)):
            return f"the model has its own `{name}`"
    if model.steps_per_execution > 1:
        return "the model was compiled with `steps_per_execution`"
    return "it runs on several devices" if keras.distribution.distribution() else None


class ForwardProbe(Probe):
    """Its samples are the tensors of the model's input."""

    def __init__(self, model: keras.Model, mode: str, x: Any) -> None:
        self.settings = settings_of(model)
        self._model, self._mode = model, mode
        self._structure = keras.tree.map_structure(lambda _: 0, x)
        self._forms = forms_of(x)

    def identity(self, part: Part) -> Hashable:
        """Nothing tells that two passes compute the same, so no other probe shares it."""
        return self, tuple(part.features)

    def forward(self, call: Callable[..., Any], leaves: list[Any]) -> Any:
        """`call` takes the model's arguments."""
        x = keras.tree.pack_sequence_as(self._structure, leaves)
        return call(x, training=self._mode == "train") if takes_training(self._model) else call(x)

    def collect(self, slots: list[Slot], checks: Sequence[int], zeros: Any) -> Callable[..., Any]:
        """A function that runs the forward pass as far as these slots need."""
        numbers, keys = self.flow.inputs(slots, checks), {key for key, _ in slots}

        def run(call: Callable[..., Any], inputs: list[Any]) -> list[Any]:
            given, rows = dict(zip(numbers, inputs, strict=True)), len(inputs[0])
            leaves = [
                given[n] if n in given else zeros((rows, *shape), dtype=dtype)
                for n, (shape, dtype) in enumerate(self._forms)
            ]
            found: dict[CallKey, list[Any]] = {}

            def note(key: CallKey, layer: Any, own: Any, arguments: Any) -> Any:
                outputs = own()
                if key in keys:
                    found[key] = with_masks(outputs)
                    if len(found) == len(keys):
                        raise _HasAll
                return outputs

            try:
                with handling_calls(note, Backend()):
                    self.forward(call, leaves)
            except _HasAll:
                return [found[key][number] for key, number in slots]
            raise Unremembered("the model does not call its layers the same way each time")

        return run


class _HasAll(BaseException):
    """Not an `Exception`, which Keras would reword."""


def forms_of(x: Any) -> tuple[Any, ...]:
    return tuple((tuple(each.shape[1:]), each.dtype) for each in keras.tree.flatten(x))


def inputs_of(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


class ForwardRunner(FeatureRunner):
    """Looks anew when a setting has changed. Batches of another form than the first run as ever."""

    probe_class: Callable[..., ForwardProbe]

    def __init__(self, program: Program, finding: Finding) -> None:
        super().__init__(program, finding)
        self._settings: list[Any] | None = None
        self._forms: tuple[Any, ...] | None = None
        self._settings_may_differ = True

    def expect_changes(self) -> None:
        super().expect_changes()
        self._settings_may_differ = True

    def frozen_part_for(self, batch: Any) -> FrozenPart | None:
        x = inputs_of(batch)
        if not all(len(getattr(each, "shape", ())) for each in keras.tree.flatten(x)):
            return None
        if self._settings_may_differ:
            self._settings_may_differ = False
            if (settings := settings_of(self.model)) != self._settings:
                self._settings, self._forms = settings, forms_of(x)
                self.finding.look(functools.partial(self.probe_class, self.program, x))
        return self.finding.frozen if forms_of(x) == self._forms else None
