"""The program starts here. This module imports next to nothing, so that Ctrl-C is handled from the first moment."""

import atexit
import gc
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from quantkit.cli import streams

_INTERRUPTED = 130  # Shells report SIGINT as 128 + 2.


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    streams.interrupted.set()
    raise KeyboardInterrupt


def main() -> NoReturn:
    """Set up signals and streams, run the command line, and exit with its code."""
    streams.interrupted.clear()
    # A termination unwinds as Ctrl-C does, so that temporary files are removed.
    signal.signal(signal.SIGTERM, _interrupt)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        if sys.argv[1:2] != ["record"]:  # A recorded program keeps its own environment.
            os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
        atexit.register(gc.freeze)  # Collecting the libraries' objects at exit would take a quarter of a second.
        streams.prepare()
        from quantkit.cli.program import run

        code = run()
    except BaseException:
        # A library that is being imported may turn the interrupt into an error of its own.
        if not streams.interrupted.is_set():
            raise
        code = streams.fail("Interrupted.", _INTERRUPTED, "--json" in sys.argv)
    sys.exit(code)
