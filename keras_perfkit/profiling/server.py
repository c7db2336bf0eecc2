"""`start_server`: lets other processes trace this one, and marks the steps of its `fit` calls."""

import functools
import socket
from time import monotonic
from typing import Any

import keras
import tensorflow as tf

from keras_perfkit import _compat
from keras_perfkit._checks import check_integer, check_tensorflow
from keras_perfkit._notices import warn
from keras_perfkit.profiling.files import OUTLINE_EVENT, outline_as_stat
from keras_perfkit.profiling.outline import outline_of
from keras_perfkit.profiling.session import Capture
from keras_perfkit.training.fit_run import FitRun
from keras_perfkit.training.observer import Observer

_ports: set[int] = set()
# One trace may follow another within a step, so their beginnings cannot be seen.
_SECONDS_BETWEEN_OUTLINES = 0.2


def start_server(port: int) -> None:
    """Serves traces of this process to `capture`, and to TensorBoard's Capture Profile button.

    **The server listens on all interfaces, has no authentication, and runs until the process
    ends.** Every `fit` that begins afterwards marks its steps, whatever its callbacks. A second
    call with the same port does nothing.

    Raises:
        OSError: The port is taken.

    Example:

    ```python
    kp.profiling.start_server(6009)
    model.fit(data, epochs=100)  # Meanwhile: keras-perfkit capture localhost:6009 --log-dir logs
    ```
    """
    check_tensorflow("`start_server`")
    port = check_integer("port", port, 1, 65535)
    if port in _ports:
        return
    _check_is_free(port)
    warn(
        f"The profiler's server listens on port {port} of all interfaces, with no authentication, "
        "until this process ends. Whoever reaches it can trace the process, and have it write "
        "traces to any folder. Keep the port behind a firewall."
    )
    tf.profiler.experimental.server.start(port)
    if not _ports:
        _mark_every_fit()
    _ports.add(port)


def _check_is_free(port: int) -> None:
    """TensorFlow returns as usual from a port that is taken, or shares it with another server."""
    family = socket.AF_INET6 if (both := socket.has_dualstack_ipv6()) else socket.AF_INET
    try:
        socket.create_server(("", port), family=family, dualstack_ipv6=both).close()
    except OSError as error:
        raise OSError(
            f"The profiler's server cannot have port {port}, which is taken or not allowed "
            f"({error.strerror}). Workers on one machine each need a port of their own."
        ) from None


def _mark_every_fit() -> None:
    begin = keras.callbacks.CallbackList.on_train_begin

    @functools.wraps(begin)
    def on_train_begin(callbacks: Any, logs: Any = None) -> None:
        if run := FitRun.of(callbacks.model):
            run.add(_Announcer(run.model))
        if reason := _compat.why_tracing_may_crash():
            warn(f"Do not capture a trace of this worker: {reason}.")
        begin(callbacks, logs)

    keras.callbacks.CallbackList.on_train_begin = on_train_begin


class _Announcer(Observer):
    """Puts the model's outline into each trace that a client takes, for its layers and FLOPs."""

    job = "Describing the model in remote traces"

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._due = 0.0

    @functools.cached_property
    def _outline(self) -> str:
        return outline_as_stat(outline_of(self._model))

    def execution_begins(self, possible_steps: range) -> None:
        is_recording = _compat.profiler_is_recording() and not Capture.is_running()
        if is_recording and monotonic() >= self._due and self._model.built:
            with tf.profiler.experimental.Trace(OUTLINE_EVENT, outline=self._outline):
                self._due = monotonic() + _SECONDS_BETWEEN_OUTLINES
