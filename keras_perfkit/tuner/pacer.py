"""Keeps the fastest trial running, so that the machine's drift does not rank the later ones."""

from keras_perfkit.system.gpus import visible_gpus
from keras_perfkit.system.host_memory import available_bytes
from keras_perfkit.tuner.process import TrialError, TrialProcess
from keras_perfkit.tuner.timing import GO_ON, Turn

# The next trial may need more memory than the pacer, and must not fail for its sake.
_ROOM_IN_PEAKS = 3


class Pacer:
    """Owns one trial's process, which waits between the turns that it is asked for."""

    def __init__(self) -> None:
        self._process: TrialProcess | None = None
        self._speed = 0.0

    def slowdown(self) -> float:
        """How many times slower the machine is than the pacer's recorded speed implies."""
        if self._process is not None:
            try:
                turn: Turn = self._process.ask(GO_ON)
                return self._speed / turn.samples_per_second
            except TrialError:
                self.close()
        return 1.0

    def adopts(self, process: TrialProcess, measured: Turn) -> bool:
        """If so, the caller must leave `process` running."""
        if measured.samples_per_second <= self._speed or not _can_stay(measured):
            return False
        self.close()
        self._process, self._speed = process, measured.samples_per_second
        return True

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process, self._speed = None, 0.0


def _can_stay(measured: Turn) -> bool:
    # A waiting process would keep its share of the GPU's memory.
    return not visible_gpus() and available_bytes() / 2**20 > _ROOM_IN_PEAKS * measured.peak_mib
