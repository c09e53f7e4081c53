"""`keras_compnet.cli` under a top-level name.

Importing `keras_compnet` must import Keras, to register the saved classes, and `keras-compnet --help` cannot wait.
The library's packages are found under this name too, so that the readers whose imports are relative can check a file
before Keras loads.
"""

from pathlib import Path

_LIBRARY = Path(__file__).with_name("keras_compnet")
__path__ = [str(_LIBRARY / "cli"), str(_LIBRARY)]
