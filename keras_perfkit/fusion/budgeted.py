"""Picks loops for `accelerate`, and tries another only where the rest of the run would repay it."""

import collections
import statistics
from typing import Any

import tensorflow as tf

from keras_perfkit.data.reading import shapes_of
from keras_perfkit.engine.outlook import Outlook
from keras_perfkit.fusion import xla_fitness
from keras_perfkit.fusion.choosing import Chooser
from keras_perfkit.fusion.cursors import Cursor, StackCursor
from keras_perfkit.fusion.loop_times import LoopTimes, key_of_times, name_of_work
from keras_perfkit.fusion.loops import Progress
from keras_perfkit.fusion.prospects import Prospects
from keras_perfkit.fusion.race import LEAST_GAIN, TURN_SECONDS, UNBEATABLE_STEP_SECONDS, Race
from keras_perfkit.fusion.routes import Route
from keras_perfkit.fusion.target import Target
from keras_perfkit.internals.tf_runtime import op_determinism_is_enabled
from keras_perfkit.measure.compare import Clock, Ratio
from keras_perfkit.system.gpus import visible_gpus
from keras_perfkit.system.remembered import recall, remember

# Dispatching the ops of this many steps takes longer than XLA needs to compile them.
BATCHES_THAT_REPAY_XLA = 2000
# The first calls of a loop are short, to tell its warm-up from its steps, and to decide early.
_FIRST_CALLS = (1, 2, 4, 8)
# A trial's cost, in warm-ups of the leader. XLA compiles again for an epoch's last, short batch.
_COST_OF_XLA, _COST_OF_A_GRAPH = 3.5, 1.0
_LEAST_SECONDS_OF_XLA = 1.5
# Timing Keras's own function may take this share of what a plain run would last.
_SHARE_FOR_THE_REFERENCE = 0.04
# About the least that Keras spends round a step.
_KERAS_CALL_SECONDS = 1e-3
_CALLS_KEPT = 512
# Compiling for a shape takes about as long as this many calls of Keras's function.
_STEPS_THAT_REPAY_A_SHAPE = 128


class BudgetedChooser(Chooser):
    """`work` names the model and its shapes, and `times` has what is known of their loops."""

    def __init__(self, target: Target, cursor: Cursor, clock: Clock) -> None:
        batch, self._clock = cursor.batch(), clock
        self._outlook = Outlook.of(target.model, target.mode)
        self.prospects = Prospects(target, cursor)
        self.work = name_of_work(target, batch, cursor.spec)
        self.is_deterministic = op_determinism_is_enabled()
        self.shapes_vary = False
        self._key = key_of_times(self.work, target, isinstance(cursor, StackCursor))
        remembered = None if self.is_deterministic else recall(self._key, LoopTimes)
        self.times = remembered or LoopTimes()
        self._has_gpu = bool(visible_gpus())
        self._trains = target.mode == "train"
        self._may_time_keras = self._trains and target.may_use_original
        self._shapes, self._may_vary = shapes_of(batch), xla_fitness.shapes_may_vary(cursor.spec)
        self._calls: collections.Counter[Route] = collections.Counter()
        self._paces: collections.deque[float] = collections.deque(maxlen=_CALLS_KEPT)
        self._race: Race | None = None
        self._is_racing, self._fetch_seconds = False, 0.0
        self._runs_alone, self._steps_alone = False, 0
        self.routes = self._ranked(bool(target.model.jit_compile), isinstance(cursor, StackCursor))

    @property
    def leader(self) -> Route:
        return self.routes[0]

    @property
    def step_seconds(self) -> float | None:
        """The lower quartile of the leader's calls, which a busy machine moves least."""
        paces = self._paces
        return statistics.quantiles(paces, method="inclusive")[0] if len(paces) >= 3 else None

    def clock(self) -> float:
        if self._has_gpu and (self._race or self._calls[self.leader] < len(_FIRST_CALLS)):
            tf.test.experimental.sync_devices()
        return self._clock()

    def next_turn(self, cursor: Cursor, limit: int) -> tuple[Route, int]:
        route, self._is_racing = self.leader, False
        self._runs_alone = self._is_a_rare_shape(cursor)
        if self._runs_alone:
            self._steps_alone += 1
            return self.prospects.single, 1
        # A loop of many steps fetches the others itself.
        self._fetch_seconds = cursor.fetch_seconds
        if self._race or (self._may_vary and not self.shapes_vary):
            shapes = shapes_of(cursor.batch())
            self.shapes_vary |= _without_sizes(shapes) != _without_sizes(self._shapes)
            # A rival would have to compile for another shape, and its time would not compare.
            if self._race and shapes == self._shapes:
                (route, limit), self._is_racing = self._race.next_turn(limit), True
        first_calls = _FIRST_CALLS[:1] if self._is_racing else _FIRST_CALLS
        if self._calls[route] < len(first_calls):
            limit = min(limit, first_calls[self._calls[route]])
        return route, limit

    def record(self, route: Route, progress: Progress, seconds: float) -> None:
        self._outlook.done += progress.steps
        if self._runs_alone:
            return
        self._calls[route] += 1
        if self._calls[route] == 1:
            self.times.warm_up_seconds[route.description] = max(seconds, 1e-9)
        elif not (progress.was_compiled or progress.was_refused or self.is_deterministic):
            seconds += self._fetch_seconds
            if route is self.leader:
                self._paces.append(max(seconds, 1e-9) / progress.steps)
            if self._race and self._is_racing:
                self._race.record(progress, seconds)
                if self._race.speed_up:
                    self._end_race(self._race, self._race.speed_up)
            elif not self._race and _is_time_to_think(self._calls[route]):
                self._race = self._next_race()

    def give_up(self, route: Route, reason: str) -> None:
        self._race = None
        self.times.failures[route.description] = reason
        if route is self.leader:
            self._paces.clear()
        if route in self.routes:
            self.routes.remove(route)

    def remember(self) -> None:
        if step_seconds := self.step_seconds:
            self.times.set_pace(self.leader.description, step_seconds)
            remember(self._key, self.times)

    def _is_a_rare_shape(self, cursor: Cursor) -> bool:
        """As an epoch's last, short batch has, for which XLA would compile again."""
        adds_xla = self.leader.uses_xla and not self.prospects.single.uses_xla
        if not (adds_xla and isinstance(cursor, StackCursor) and cursor.count == 1):
            return False
        is_rare = max(self._outlook.likely_passes, self._steps_alone) < _STEPS_THAT_REPAY_A_SHAPE
        return is_rare and shapes_of(cursor.batch()) != self._shapes

    def _ranked(self, is_compiled: bool, is_stacked: bool) -> list[Route]:
        prospects, steps = self.prospects, self._outlook.batches_left
        loops = [] if prospects.why_not_graph else [prospects.graph]
        if loops and not is_stacked and steps < BATCHES_THAT_REPAY_XLA:
            loops = [prospects.direct]
        if is_compiled:
            # Keras compiles once for each shape, and so would we.
            loops = loops if self._may_vary else [prospects.xla, *loops]
        elif not (prospects.why_not_xla or prospects.xla.description in self.times.failures):
            is_doubtful = self._may_vary or prospects.convolves or prospects.hides_its_ops()
            # Inference has too few ops after its lookups, to be sure of repaying the compiler.
            is_quick = is_stacked and self._trains and not prospects.augments
            has_a_slow_front = prospects.has_a_front and not is_quick
            is_doubtful = is_doubtful or has_a_slow_front or prospects.has_large_batches
            if steps >= BATCHES_THAT_REPAY_XLA and not is_doubtful:
                loops.insert(0, prospects.xla)
        # Any loop that an earlier run has timed, by what it would take for this one.
        names = self.times.step_seconds.keys() - self.times.failures.keys()
        allowed = [] if prospects.why_not_graph else [prospects.graph, prospects.direct]
        allowed += [] if prospects.why_not_xla else [prospects.xla]
        if len(timed := [each for each in allowed if each.description in names]) > 1:
            best = min(timed, key=lambda each: self.times.seconds_for(each.description, steps))
            loops = [best, *(each for each in loops if each is not best)]
        if self.times.has_keras_won and self._may_time_keras:
            loops.insert(0, prospects.reference)
        return [*loops, prospects.single]

    def _next_race(self) -> Race | None:
        step_seconds, prospects = self.step_seconds, self.prospects
        if step_seconds is None or self.shapes_vary or self.leader is prospects.reference:
            return None
        steps, times = self._outlook.batches_left, self.times
        warm_up = times.warm_up_seconds.get(self.leader.description, 0.0)
        xla_seconds = max(_COST_OF_XLA * warm_up, _LEAST_SECONDS_OF_XLA)
        for rival, obstacle, cost in (
            (prospects.xla, prospects.why_not_xla, xla_seconds),
            (prospects.graph, prospects.why_not_graph, _COST_OF_A_GRAPH * warm_up),
        ):
            if obstacle or not self._is_untried(rival) or step_seconds < UNBEATABLE_STEP_SECONDS:
                continue
            saving = prospects.likely_saving(rival, self.leader, step_seconds)
            if saving * steps * step_seconds > cost:
                return Race(self.leader, rival, step_seconds, TURN_SECONDS / 2)
        plain_seconds = steps * (step_seconds + _KERAS_CALL_SECONDS)
        can_afford = _SHARE_FOR_THE_REFERENCE * plain_seconds > self._cost_of_keras(warm_up)
        if self._may_time_keras and self._is_untried(prospects.reference) and can_afford:
            return Race(self.leader, prospects.reference, step_seconds, TURN_SECONDS / 2, 0)
        return None

    def _cost_of_keras(self, warm_up: float) -> float:
        """It has one trace to make, and no loop. Most of a warm-up in XLA is compiling."""
        is_ours_alone = self.leader.uses_xla and not self.prospects.reference.uses_xla
        return warm_up * (0.3 if is_ours_alone else 0.9)

    def _is_untried(self, route: Route) -> bool:
        tried = (*self.times.step_seconds, *self.times.failures, self.leader.description)
        return route.description not in tried

    def _end_race(self, race: Race, speed_up: Ratio) -> None:
        self._race, step_seconds = None, self.step_seconds or self._paces[-1]
        self.times.set_pace(race.leader.description, step_seconds)
        self.times.step_seconds[race.rival.description] = step_seconds / speed_up.median
        # Keras's function has turns of single steps, which noise moves most.
        gain = speed_up.low if race.rival is self.prospects.reference else speed_up.median
        if gain > LEAST_GAIN:
            self.promote(race.rival)
            self.times.has_keras_won = race.rival is self.prospects.reference
            self._paces.clear()


def _is_time_to_think(calls: int) -> bool:
    """Often at first, and then seldom enough to cost nothing."""
    return calls >= len(_FIRST_CALLS) and (calls <= 32 or calls % 32 == 0)


def _without_sizes(shapes: Any) -> Any:
    return [shape and shape[1:] for shape in shapes]
