"""The `corral` command."""

import io
import os
import sys

from ..errors import CorralError
from . import run
from ._signals import signal
from ._text import complain


def main() -> int:
    # Ctrl-C ends the command as it does any other, with no traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _fill_standard_streams()
    arguments = sys.argv[1:]
    failure = run.OWN_FAILURE
    try:
        # The commonest form has nothing to parse, and argparse takes as long as the sandbox.
        if len(arguments) > 2 and arguments[:2] == ["run", "--"]:
            run.run(arguments[2:])
        from ._parser import parse

        options = parse(arguments)
        failure = options.failure
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        status: int = options.main(options)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except (CorralError, OSError) as error:
        complain(str(error))
        return failure


def _fill_standard_streams() -> None:
    """Else the socket could take the number of a closed one, and be sent a command's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
