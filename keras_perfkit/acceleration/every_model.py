"""`accelerate()` without a model: waits for the imports, and then takes on every model."""

import atexit
import functools
import gc
import sys
from typing import Any

from keras_perfkit.acceleration.onednn_guard import guard_onednn
from keras_perfkit.acceleration.process import Process, Stream, process_in_force, put_in_force
from keras_perfkit.acceleration.process_settings import ProcessSettings
from keras_perfkit.internals.tf_runtime import onednn_is_on, runtime_has_started
from keras_perfkit.loading.import_watch import on_import
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.messages.notices import describe, warn

_LESSER_COLLECTIONS_FOR_A_FULL_ONE = 50


def accelerate_process(
    skip: frozenset[str], verbose: bool, stream: Stream = "stdout", compares_runs: bool = True
) -> None:
    """A later call can add to what is skipped, as a script under `keras-perfkit run` may."""
    if process := process_in_force():
        process.settings.skip |= skip
        process.verbose = verbose
        return
    settings = ProcessSettings(skip, compares_runs)
    put_in_force(Process(settings, verbose, stream))
    if not sys.modules.get("tensorflow"):
        on_import("tensorflow", settings.after_import, before=settings.before_import)
    on_import("keras", functools.partial(_follow_all_models, settings))
    on_import("keras_tuner", _spare_imports_the_collector)


def _follow_all_models(settings: ProcessSettings) -> None:
    try:
        from keras_perfkit.engine.following import intercept
        from keras_perfkit.engine.session import Session

        _put_off_full_collections()
        session = Session()
        intercept(session, "prepare", _take_on)
        settings.await_the_first_op(session)
        if runs_on_tensorflow() and onednn_is_on():
            guard_onednn()
    except Exception as error:
        warn(f"`accelerate` does nothing ({describe(error)}). The program goes on.")


def _put_off_full_collections() -> None:
    """To about when they would be due, had the collector counted the objects of the imports."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _LESSER_COLLECTIONS_FOR_A_FULL_ONE))


def _spare_imports_the_collector() -> None:
    """keras-tuner collects garbage twice a trial, which mostly goes through what was imported.

    A model that exists by now must stay collectable.
    """
    if runs_on_tensorflow() and not runtime_has_started():
        gc.freeze()
        # Or a file that an earlier class holds would never be flushed.
        atexit.register(gc.unfreeze)


def _take_on(model: Any, mode: str) -> None:
    from keras_perfkit.acceleration.accelerator import Accelerator

    Accelerator.on(model)
