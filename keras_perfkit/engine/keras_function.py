"""A function that Keras made for a model's steps, and what its traces fix for good."""

import collections
import itertools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit.data.python_sources import drained
from keras_perfkit.data.reading import shapes_of
from keras_perfkit.engine.session import kept_on, patched
from keras_perfkit.engine.trace_history import TraceHistory, argument_of, spec_of
from keras_perfkit.internals.keras_loops import keras_fetches_in_python, traced_step_of
from keras_perfkit.internals.keras_models import is_stock
from keras_perfkit.internals.tf_functions import traces_of
from keras_perfkit.internals.traced_functions import draws_from_a_seeded_stream, work_of

SEEDED_STREAM = (
    "the step draws from `tf.random` with a seed, and each new trace of it would start those "
    "numbers again. `keras.random` with a `SeedGenerator` has no such cost"
)
CHANGED_SETTINGS = (
    "`trainable` or another setting has changed since the step was traced, which Keras ignores "
    "until `compile` is called again"
)


class KerasFunction:
    """Runs batches that were fetched in Python on the traces that a plain `fit` would use.

    Attributes:
        sees_shapes: Whether Keras traces the step for the shapes of real batches. If not, it does
            so for the spec of the dataset.
        history: Kept on `original`, if `function` stands in for that.
    """

    def __init__(self, model: keras.Model, mode: str, function: Any, original: Any = None) -> None:
        self.function = function
        self.sees_shapes = mode == "predict" or keras_fetches_in_python(model)
        self._model, self._mode = model, mode
        self.is_stock = is_stock(function)
        self._step = traced_step_of(function)
        self.history = kept_on(original or function, TraceHistory, TraceHistory)
        self._traces_noted = 0
        self._prepared: dict[Any, Any] = {}
        self._feeds: weakref.WeakKeyDictionary[Any, _Feed] = weakref.WeakKeyDictionary()

    @property
    def was_traced(self) -> bool:
        return bool(self._traces())

    def knows_batch_size(self, batch: Any, element_spec: Any) -> bool:
        specs = tf.nest.flatten(self.spec_traced_for(batch, element_spec))
        shapes = (spec.shape for spec in specs if spec is not None and spec.shape.rank != 0)
        return all(shape[0] is not None for shape in itertools.islice(shapes, 1))

    def as_traced_for(self, batch: Any, element_spec: Any) -> AbstractContextManager[None]:
        """In this context a new trace sees the model that Keras's trace for `batch` would have."""
        spec = self.spec_traced_for(batch, element_spec)
        return self.history.as_first_traced(self._model, spec)

    def spec_traced_for(self, batch: Any, element_spec: Any) -> Any:
        traces = self._traces()
        for trace in traces[self._traces_noted :]:
            spec = argument_of(trace)
            spec = self.history.spec_for(spec[0] if self._mode == "predict" else spec)
            with self.history.as_first_traced(self._model, spec):
                self._traces_noted += 1
        return self.history.spec_for(spec_of(batch if self.sees_shapes else element_spec))

    def prepare(self, batch: Any, element_spec: Any) -> None:
        """Makes the trace that would run `batch` in a plain `fit`, had it seen all before it."""
        if self._step is None or self._mode == "predict":
            return
        shapes = shapes_of(batch) if self.sees_shapes else id(element_spec)
        if shapes not in self._prepared:
            with self.as_traced_for(batch, element_spec):
                self._step.get_concrete_function(self.spec_traced_for(batch, element_spec))
            self._prepared[shapes] = element_spec  # Held, so that its id stays its own.

    def run_one(self, batch: Any, element_spec: Any) -> Any:
        self.prepare(batch, element_spec)
        return self.function([batch])

    def run_execution(
        self, source: Iterator[Any], steps: int, element_spec: Any
    ) -> tuple[Any, list[Any]]:
        """Gives the outputs of up to `steps` batches, and those. An error of `source` follows them.

        They run on the very kernels of a plain `fit`, which hold the place of `tf.random`.
        """
        batches = [next(source)]
        if self.sees_shapes:
            return self.function(batches), batches
        if source not in self._feeds:
            self._feeds[source] = _Feed(element_spec)
        try:
            batches.extend(itertools.islice(source, steps - 1))
        finally:
            outputs = self.function(self._feeds[source].holding(batches))
        return outputs, batches

    def why_another_trace_differs(self, may_draw_anew: bool) -> str | None:
        """If Keras has traced the step, this traces it once more to see."""
        if not may_draw_anew and self.draws_from_a_seeded_stream():
            return SEEDED_STREAM
        if traces := self._traces():
            step = traced_step_of(self._new_function())
            if work_of(step.get_concrete_function(argument_of(traces[0]))) != work_of(traces[0]):
                return CHANGED_SETTINGS
        return None

    def draws_from_a_seeded_stream(self) -> bool:
        return any(map(draws_from_a_seeded_stream, self._traces()[:1]))

    def _new_function(self) -> Any:
        model, name = self._model, f"{self._mode}_function"
        make = getattr(type(model), f"make_{name}")
        # Another thread may be calling the model's function. A user's maker may lack `force`.
        present, options = (self.function, {"force": True}) if is_stock(make) else (None, {})
        with patched(model, **{name: present}):
            make(model, **options)
            return getattr(model, name)

    def _traces(self) -> list[Any]:
        return [] if self._step is None else traces_of(self._step)


class _Feed:
    """An iterator of a dataset's type, which gives the batches that it was last handed."""

    def __init__(self, element_spec: Any) -> None:
        waiting: collections.deque[Any] = collections.deque()

        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.autotune.enabled = False
        dataset = drained(waiting, element_spec)
        self._waiting, self._iterator = waiting, iter(dataset.with_options(options))

    def holding(self, batches: list[Any]) -> Any:
        self._waiting.extend(batches)
        return self._iterator
