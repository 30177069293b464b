"""`corral mcp`."""

import os
from argparse import Namespace

from . import _flags, _session
from ._report import Commands

_POLICIES = ["on-request", "on-failure", "untrusted", "never"]


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "mcp", help="serve the tools to an MCP client, on stdin and stdout", allow_abbrev=False
    )
    _flags.add_to(parser)
    parser.add_argument(
        "--cwd",
        metavar="DIR",
        type=_flags.filled,
        help="the workspace; default: the current folder",
    )
    parser.add_argument(
        "--approval",
        metavar="POLICY",
        choices=_POLICIES,
        default=_POLICIES[0],
        help="when to ask the user: %(choices)s; default: %(default)s",
    )
    parser.set_defaults(main=mcp)


def mcp(options: Namespace) -> int:
    from ..mcp_server import nesting

    nesting.refuse_if_started_by_a_daemon()

    import trio

    from ..mcp_server.server import serve

    # No shell has expanded the arguments in a client's configuration.
    workspace = options.cwd and os.path.expanduser(options.cwd)
    settings = _session.settings(_flags.profile(options), workspace)
    trio.run(serve, settings | {"approval": options.approval}, _flags.grant(options))
    return 0
