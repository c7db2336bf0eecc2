"""Keras 3 callbacks and layers that make TensorFlow's performance practices the default.

Names load on first use, so importing this package does not import TensorFlow.
"""

from keras_perfkit.loading.lazy_names import lazy_names as _lazy_names
from keras_perfkit.loading.saved_layers import register_layers_with_keras as _register_layers

__version__ = "0.2.5"
__getattr__, __dir__, __all__ = _lazy_names(__name__, __file__)

_register_layers()
