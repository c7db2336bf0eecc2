"""The private names of TensorFlow that only `hub` uses. `test_holders.py` pins them."""

import hashlib
import importlib
import importlib.util
import os
import sys
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import keras
from packaging.version import Version

from keras_perfkit.engine.session import Session
from keras_perfkit.hub.cache_folder import cache_folder
from keras_perfkit.hub.cache_locks import wait_for_lock
from keras_perfkit.hub.links import CHINA_MIRROR, module_address
from keras_perfkit.internals.lookup import (
    local_of,
    locals_on_stack,
    of_tensorflow,
    private,
    private_module,
)


def gradients_are_being_recorded() -> bool:
    return bool(of_tensorflow("eager.record", "could_possibly_record")())


def in_safe_mode() -> bool:
    """Whether Keras is deserializing with `safe_mode=True`. `clone_model` is not."""
    return private(private_module("keras.src.saving.serialization_lib"), "in_safe_mode")() is True


def safe_mode_scope(safe_mode: bool) -> Any:
    """As in Keras's `load_model`, `enable_unsafe_deserialization()` outweighs the argument."""
    library = private_module("keras.src.saving.serialization_lib")
    is_turned_off = private(library, "in_safe_mode")() is False
    return private(library, "SafeModeScope")(bool(safe_mode) and not is_turned_off)


def function_from_bytecode(saved: list[Any], names: dict[str, Any]) -> Any:
    code, defaults, closure = saved
    load = private(private_module("keras.src.utils.python_utils"), "func_load")
    return load(code, defaults and tuple(defaults), closure, names)


def snake_case(class_name: str) -> str:
    return str(private(private_module("keras.src.utils.naming"), "to_snake_case")(class_name))


def own_variables(layer: keras.Layer) -> list[Any]:
    """Not those of the layers inside it. Those that were made trainable come first."""
    return [*private(layer, "_trainable_variables"), *private(layer, "_non_trainable_variables")]


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(private(layer, "_layers"))


def saved_model_being_loaded() -> zipfile.ZipFile | str | None:
    """The `.keras` archive, or unzipped folder, that `load_model` is reading.

    Keras's own hook for assets comes after it has built the model and restored its weights.
    """
    for names in locals_on_stack("_load_model_from_fileobj", "_load_model_from_dir"):
        source: zipfile.ZipFile | str = names.get("zf") or local_of(names, "dirpath")
        return source
    return None


def declare_input_shape(layer: keras.Layer, shape: tuple[int | None, ...]) -> None:
    """Has a Sequential model that starts with `layer` add an input of this shape."""
    if "float" in layer.compute_dtype:
        vars(layer)["_input_shape_arg"] = shape
    else:
        # The route above always adds a float input; this one takes the layer's dtype.
        layer.input_shape = (None, *shape)


def import_tensorflow_hub() -> ModuleType:
    """tensorflow_hub wants one function of `pkg_resources`, which setuptools 82 removed."""
    if "tensorflow_hub" in sys.modules or importlib.util.find_spec("pkg_resources"):
        return importlib.import_module("tensorflow_hub")
    stand_in = ModuleType("pkg_resources")
    vars(stand_in)["parse_version"] = Version
    sys.modules["pkg_resources"] = stand_in
    try:
        return importlib.import_module("tensorflow_hub")
    finally:
        del sys.modules["pkg_resources"]


class HubDownload(NamedTuple):
    """How tensorflow_hub would fetch a URL handle, and where it would keep it."""

    handle: str
    url: str
    ssl_context: Any
    cache_entry: str


def plan_hub_download(handle: str) -> HubDownload | None:
    """None if tensorflow_hub would not download an archive over HTTP for this handle."""
    hub = import_tensorflow_hub()
    compressed = hub.compressed_module_resolver
    resolver = compressed.HttpCompressedFileResolver()
    cache = cache_folder(hub.resolver.tfhub_cache_dir())
    if not resolver.is_supported(handle) or "://" in cache:
        return None
    address = module_address(handle)
    if (name := address.removeprefix(f"https://{CHINA_MIRROR}/")) != address:
        url = private(compressed, "_GCS_GOOGLE_CN_TEMPLATE") % name
    else:
        url = private(resolver, "_append_compressed_format_query")(address)
    entry = os.path.join(cache, hashlib.sha1(handle.encode(), usedforsecurity=False).hexdigest())
    return HubDownload(handle, url, private(resolver, "_context"), entry)


def fill_hub_cache(
    handle: str, entry: str, fill: Callable[[str], None], lock_seconds: float
) -> None:
    """Has `fill` write a draft folder under tensorflow_hub's lock, then renames it to `entry`."""
    resolver = import_tensorflow_hub().resolver
    with Session() as session:
        # Its own wait is silent, and takes minutes to notice that the lock's owner is dead.
        session.wrap(resolver, "_wait_for_lock_to_disappear", lambda _, *args: wait_for_lock(*args))
        resolver.atomic_download(handle, lambda _, draft: fill(draft), entry, lock_seconds)


def parse_saved_model(folder: str) -> Any:
    """The `SavedModel` message in `folder`. Raises OSError if it is missing or damaged."""
    return of_tensorflow("saved_model.loader_impl", "parse_saved_model")(folder)


def asset_paths(folder: str, meta_graph: Any) -> list[str]:
    """The files that a graph of the module in `folder` reads, in TF1's or TF2's listing."""
    assets = of_tensorflow("saved_model.loader_impl", "get_asset_tensors")(folder, meta_graph)
    return list(map(os.fsdecode, assets.values()))
