"""The `keras-ctx` command. Keras is imported only once the arguments are understood."""

import contextlib
import faulthandler
import os
import platform
import sys
from collections.abc import Iterator, Sequence

from keras_ctx import _display
from keras_ctx.cli._parser import parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and report a mistake in the input as a message."""
    options = parser().parse_args(arguments)
    if options.command in ("train", "compare") and platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on some CPUs. It trains faster there, and predicts one image
        # a hundred times more slowly.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    _display.SHOWS_PROGRESS.set(True)
    is_asked_for = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"
    try:
        with contextlib.nullcontext() if is_asked_for else _without_native_logs():
            from keras_ctx.cli import _commands

            getattr(_commands, options.command)(options)
    except (ValueError, OSError, RuntimeError, FloatingPointError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        resumes = options.command in ("train", "compare")
        sys.exit("Interrupted." + " The same command resumes the run." * resumes)


@contextlib.contextmanager
def _without_native_logs() -> Iterator[None]:
    """Drop what C++ writes to the error stream. TensorFlow's first lines ignore its log level."""
    with os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as screen:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        faulthandler.enable(screen)  # a crash still says where it happened
        try:
            with contextlib.redirect_stderr(screen):
                yield
        finally:
            faulthandler.disable()
            os.dup2(screen.fileno(), 2)
