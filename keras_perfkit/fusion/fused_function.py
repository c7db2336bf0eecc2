"""The train, test or predict function of a fused model: runs each chunk on the best loop."""

import re
from collections.abc import Callable
from time import perf_counter
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit._notices import describe, warn
from keras_perfkit.fusion.cursors import FetchCursor, StackCursor
from keras_perfkit.fusion.loops import Progress, TooManyShapes, Unsuitable
from keras_perfkit.fusion.passes import Pass
from keras_perfkit.fusion.race import Race
from keras_perfkit.fusion.routes import JitChoice, Mode, Ranking, Route, Target, rank_routes
from keras_perfkit.system.gpus import visible_gpus
from keras_perfkit.training.chunks import Chunk


class FusedFunction:
    """Stands in for one of a model's functions. Anything but a `Chunk` goes to Keras's own."""

    def __init__(self, model: keras.Model, mode: Mode, steps: int, jit_compile: JitChoice) -> None:
        self.steps = steps
        self.may_use_xla = jit_compile is not False
        self.batches_offered = 0
        self._mode = mode
        self._plain_function: Callable[[Any], Any] = getattr(model, f"{mode}_function")
        step_method = getattr(model, f"{mode}_step")
        self._target = Target(model, mode, jit_compile, step_method, self._plain_function)
        self._runners: dict[Any, _Runner] = {}
        self._latest: tuple[Any, _Runner] | None = None

    def __call__(self, data: Any) -> Any:
        chunk = data[0] if isinstance(data, list) else data
        if not isinstance(chunk, Chunk):
            return self._plain_function(data)
        source = chunk.iterator.iterator if isinstance(chunk.iterator, Pass) else chunk.iterator
        cursor = source if isinstance(source, StackCursor) else FetchCursor(source)
        while chunk.steps_run < chunk.limit and cursor.has_batch():
            outputs, steps, samples, _ = self._runner(cursor).run(
                cursor, chunk.limit - chunk.steps_run
            )
            chunk.steps_run += steps
            chunk.samples += samples
            if self._mode == "predict":
                break  # Keras joins the outputs, and knows how when their shapes differ.
        if isinstance(cursor, StackCursor):
            chunk.input_seconds, cursor.seconds_waited = cursor.seconds_waited, 0.0
        if not chunk.steps_run:
            raise StopIteration
        return outputs

    def _runner(self, cursor: StackCursor | FetchCursor) -> "_Runner":
        if self._latest is None or self._latest[0] is not cursor.spec:
            key = (type(cursor), tf.data.DatasetSpec(cursor.spec))
            if key not in self._runners:
                self._runners[key] = _Runner(
                    rank_routes(self._target, cursor), self._mode == "train"
                )
            self._latest = cursor.spec, self._runners[key]
        return self._latest[1]


class _Runner:
    """Runs batches of one spec: falls back when a loop fails, and lets two loops race."""

    def __init__(self, ranking: Ranking, is_announced: bool) -> None:
        self._routes = ranking.routes
        self._is_announced = is_announced
        # A GPU runs behind Python, so the time of a call says little there.
        rival = None if visible_gpus() else ranking.rival
        self._race = rival and Race(ranking.routes[0], rival)

    def run(self, cursor: StackCursor | FetchCursor, limit: int) -> Progress:
        while True:
            route, most = self._race.next_turn(limit) if self._race else (self._routes[0], limit)
            # A fetching loop is tried on one step: if it fails, the batch is still in hand.
            if not route.is_proven and isinstance(cursor, FetchCursor):
                most = 1
            started_at = perf_counter()
            try:
                progress = route.loop.run(cursor, most)
                break
            except Exception as error:
                if route is self._routes[-1] or not _may_try_another_loop(error, route):
                    raise
                if isinstance(error, TooManyShapes) and isinstance(cursor, StackCursor):
                    return self._run_one_alone(cursor, str(error))
                self._give_up(route, _as_reason(error))
        if not route.is_proven:
            route.is_proven = True
            self._announce(route)
        if self._race:
            self._race.record(route, progress, perf_counter() - started_at)
            if self._race.winner:
                self._end_race(self._race)
        return progress

    def _run_one_alone(self, cursor: StackCursor, reason: str) -> Progress:
        """Every loop over a stack has that limit. The shapes compiled so far keep their loop."""
        alone = self._routes[-1]
        if alone.reason is None:
            alone.reason = reason
            if self._is_announced:
                warn(f"`fuse_steps` runs batches of any new shape one a call, because {reason}.")
        return alone.loop.run(cursor, 1)

    def _give_up(self, route: Route, reason: str) -> None:
        self._race = None
        if route is self._routes[0]:
            del self._routes[0]
            self._routes[0].reason = reason
            if self._routes[0].is_proven:
                self._announce(self._routes[0])
        elif route in self._routes:
            self._routes.remove(route)

    def _end_race(self, race: Race) -> None:
        self._race = None
        if race.winner is race.rival:
            self._routes = [race.rival, *(each for each in self._routes if each is not race.rival)]
            race.rival.reason = f"that measured {race.speed_up:.1f} times as fast"
            self._announce(race.rival)

    def _announce(self, route: Route) -> None:
        if route.reason and self._is_announced:
            warn(f"`fuse_steps` runs {route.description}, because {route.reason}.")


def _may_try_another_loop(error: Exception, route: Route) -> bool:
    """Only if `error` came from tracing or compiling, so that no variable has changed."""
    if isinstance(error, Unsuitable):
        return True
    if route.is_proven or isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return False
    return route.uses_xla or not isinstance(error, tf.errors.OpError)


def _as_reason(error: Exception) -> str:
    if isinstance(error, Unsuitable):
        return str(error)
    unsupported = re.search(r"on XLA_\w+_JIT: (\w+)", str(error))
    if unsupported:
        return f"XLA cannot compile the op {unsupported[1]}"
    return f"a faster loop failed ({describe(error)})"
