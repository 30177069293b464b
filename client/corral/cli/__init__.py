"""The `corral` command."""

import io
import os
import sys

from .._display import complain
from ..errors import CorralError
from . import run
from ._relay import BROKEN_PIPE, die_on_ctrl_c


def main() -> int:
    die_on_ctrl_c()
    _fill_standard_streams()
    arguments = sys.argv[1:]
    failure = run.OWN_FAILURE
    try:
        run.run_if_plain(arguments)
        from ._parser import execute, parse

        options = parse(arguments)
        failure = options.failure
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        status = execute(options)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        os._exit(BROKEN_PIPE)
    except (CorralError, OSError) as error:
        complain(str(error))
        return failure


def _fill_standard_streams() -> None:
    """Else the socket could take the number of a closed one, and be sent a command's output."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
