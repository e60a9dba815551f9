"""A debugger whose opening notes stay out of the benchmarks' output."""

import contextlib
import io

from lstmdbg import Debugger


def quiet_debugger(**settings):
    with contextlib.redirect_stderr(io.StringIO()):
        return Debugger(**settings)
