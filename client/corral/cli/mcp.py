"""`corral mcp`."""

import os
from argparse import Namespace

from ..mcp_server import nesting
from . import _flags, _session


def main(options: Namespace) -> int:
    nesting.refuse_if_started_by_a_daemon()  # Before the imports, which take a second.

    import trio

    from ..mcp_server.server import serve

    # No shell has expanded the arguments in a client's configuration.
    workspace = os.path.expanduser(options.cwd) if options.cwd else None
    settings = _session.settings(_flags.profile(options), workspace)
    trio.run(
        serve, settings | {"approval": options.approval}, _flags.grant(options), options.keep_cwd
    )
    return 0
