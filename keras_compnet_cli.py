"""`keras_compnet.cli` under a top-level name.

Importing `keras_compnet` must import Keras, to register the saved classes, and `keras-compnet --help` cannot wait.
"""

from pathlib import Path

__path__ = [str(Path(__file__).with_name("keras_compnet") / "cli")]
