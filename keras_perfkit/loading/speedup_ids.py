"""The ids of the speed-ups, which are the names of their files. Importing those imports Keras."""

import importlib.util
import pkgutil

# The others need TensorFlow. These import it only inside functions, as that takes seconds.
ON_EVERY_BACKEND = (
    *("mixed_precision", "optimize", "remembered_features"),
    *("short_calls", "steps_per_execution", "uncopied_arrays"),
)


def speedup_ids() -> tuple[str, ...]:
    package = importlib.util.find_spec("keras_perfkit.speedups")
    files = pkgutil.iter_modules(package.submodule_search_locations if package else ())
    return tuple(sorted(module.name for module in files))
