"""Runs one command, and turns its failures into one line and an exit status."""

import contextlib
import importlib
import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence

from . import preflight
from .arguments import parser


def _one_line(kind: str, message: object) -> str:
    return f"keras-compnet: {kind}: {' '.join(str(message).split())}"


@contextlib.contextmanager
def _native_stderr_muted() -> Iterator[None]:
    """Mutes stderr's file descriptor, to which TensorFlow's libraries write as they load, whatever the log level."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        preflight.check(arguments)
        # Keras prints its progress to stdout, which is kept for results.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(_one_line("warning", message))  # type: ignore[assignment]
            with contextlib.nullcontext() if arguments.traceback else _native_stderr_muted():
                command = importlib.import_module(f".{arguments.command}", __package__)
            results = command.run(arguments)
        if isinstance(results, str):
            print(results, flush=True)
        else:  # Results that may not fit in memory come as a temporary file.
            with results:
                shutil.copyfileobj(results, sys.stdout)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nkeras-compnet: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python would report that again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        expected = isinstance(error, ValueError | OSError | ImportError)
        message = error if expected else f"{type(error).__name__}: {error} (--traceback shows where)"
        print(_one_line("error", message), file=sys.stderr)
        return 1
    return 0
