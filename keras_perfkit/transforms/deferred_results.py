"""Leaves the results of the compiled metrics out of each step, for a loop to add once."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.engine.program import Step, StepTransform
from keras_perfkit.engine.session import Session
from keras_perfkit.internals.keras_models import compiled_metrics
from keras_perfkit.internals.tf_functions import quick_caller
from keras_perfkit.internals.tf_graphs import written_resources


class DeferredResults(StepTransform):
    """Serves one trace."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._metrics = compiled_metrics(model)
        self._results: dict[str, Any] = {}
        self._deferred: set[str] = set()
        # The places, in the step's graph, of the ops that compute the results.
        self._reads = range(0)

    def patch(self, session: Session) -> None:
        if self._metrics is not None:
            session.wrap(self._metrics, "result", self._note_results)

    def __call__(self, step: Step, batch: Any) -> Any:
        outputs = step(batch)
        if not (self._results and isinstance(outputs, dict)) or self._is_overwritten():
            return {} if outputs is None else outputs
        self._deferred = {
            name for name, value in self._results.items() if outputs.get(name) is value
        }
        return {name: value for name, value in outputs.items() if name not in self._deferred}

    def added_to(self, logs: Any) -> Any:
        if not self._deferred:
            return dict(logs)
        results = self._quick_results([]) if tf.executing_eagerly() else self._traced_results()
        return {**logs, **{name: results[name] for name in self._deferred}}

    @functools.cached_property
    def _traced_results(self) -> Any:
        return tf.function(self._metrics.result, autograph=False)  # As in Keras's step.

    @functools.cached_property
    def _quick_results(self) -> Any:
        return quick_caller(self._traced_results.get_concrete_function())

    def _note_results(self, compute: Any) -> dict[str, Any]:
        first = len(_ops())
        self._results.update(compute())
        self._reads = range(first, len(_ops()))
        return dict(self._results)

    def _is_overwritten(self) -> bool:
        """Whether the step goes on to change a variable that the results have used."""
        ops = _ops()
        used = {each.ref() for place in self._reads for each in ops[place].inputs}
        later = (each for op in ops[self._reads.stop :] for each in written_resources(op))
        return any(each.ref() in used for each in later)


def _ops() -> Any:
    return tf.compat.v1.get_default_graph().get_operations()
