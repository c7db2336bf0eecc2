"""Whoever turns oneDNN on for the process also keeps it from its two faults."""

import functools


@functools.cache
def guard_onednn() -> None:
    from keras_perfkit.engine.session import Session
    from keras_perfkit.kernels.single_images import guard_single_images, is_guarded
    from keras_perfkit.transforms.strided_pointwise import guard_filter_gradients

    session = Session()
    guard_filter_gradients(session)
    guard_single_images(session)
    if is_guarded():
        from keras_perfkit.kernels.single_module_images import guard_modules

        guard_modules(session)
