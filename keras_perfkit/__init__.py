"""Keras 3 callbacks and layers that make TensorFlow's performance practices the default.

Names load on first use, so importing this package does not import TensorFlow.
"""

from typing import TYPE_CHECKING

from keras_perfkit._lazy import name_loader as _name_loader
from keras_perfkit._notices import PerfkitWarning
from keras_perfkit._registration import register_layers_with_keras as _register_layers_with_keras

if TYPE_CHECKING:
    from keras_perfkit import callbacks, data, distribute, hub, layers, profiling, tuner
    from keras_perfkit.findings import Finding, PracticeError
    from keras_perfkit.fusion.fuse import fuse_steps
    from keras_perfkit.practices.audit import audit
    from keras_perfkit.practices.compilation import inspect_compilation
    from keras_perfkit.practices.fold import fold_batch_norm
    from keras_perfkit.practices.optimize import optimize
    from keras_perfkit.report.record import Report
    from keras_perfkit.system.configure import configure
    from keras_perfkit.system.sessions import session_config, session_run_options

__version__ = "0.1.1"
__all__ = [
    "Finding",
    "PerfkitWarning",
    "PracticeError",
    "Report",
    "audit",
    "callbacks",
    "configure",
    "data",
    "distribute",
    "fold_batch_norm",
    "fuse_steps",
    "hub",
    "inspect_compilation",
    "layers",
    "optimize",
    "profiling",
    "session_config",
    "session_run_options",
    "tuner",
]

_MODULE_OF = {
    **dict.fromkeys(("callbacks", "data", "distribute", "hub", "layers", "profiling", "tuner")),
    "Finding": "findings",
    "PracticeError": "findings",
    "Report": "report.record",
    "audit": "practices.audit",
    "configure": "system.configure",
    "fold_batch_norm": "practices.fold",
    "fuse_steps": "fusion.fuse",
    "inspect_compilation": "practices.compilation",
    "optimize": "practices.optimize",
    "session_config": "system.sessions",
    "session_run_options": "system.sessions",
}
__getattr__ = _name_loader(__name__, _MODULE_OF)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_register_layers_with_keras()
