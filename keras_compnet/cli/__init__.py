"""The `keras-compnet` command.

It starts under the top-level name `keras_compnet_cli`, so that `--help` need not import Keras. Hence
siblings are imported relatively, and `keras_compnet` only by modules that load after parsing.
"""
