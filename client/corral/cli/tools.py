"""`corral tools`."""

from argparse import Namespace
from typing import Any

from .. import _dial
from . import _session
from ._report import Commands, add_json_flag, print_json, print_table, running_daemon
from ._text import printable


def register(commands: Commands) -> None:
    parser = commands.add_parser("tools", help="list the tools, and why each is there or not")
    parser.add_argument("--explain", metavar="NAME", help="only this tool or namespace, in full")
    parser.add_argument(
        "--session", metavar="ID", help="default: a temporary one in the current folder"
    )
    add_json_flag(parser)
    parser.set_defaults(main=tools)


def tools(options: Namespace) -> int:
    found = _explain(options.session, options.explain)
    if options.json:
        print_json({"tools": found})
    elif options.explain is not None:
        print("\n\n".join(map(_in_full, found)))
    else:
        print_table(
            ["TOOL", "STATE", "ORIGIN", "REASON"],
            ([_name(tool), tool["state"], tool["origin"], tool["reason"]] for tool in found),
        )
    return 0


def _explain(session: str | None, name: str | None) -> Any:
    if session is not None:
        if (link := running_daemon()) is None:
            raise _dial.not_running()
        with link:
            return link.call("tool.explain", session=session, name=name)["tools"]
    with _dial.dial() as link:
        # It runs no command, and a writable workspace is refused in the home folder.
        session = _session.begin(link, _session.settings("read-only"), None)
        found = link.call("tool.explain", session=session, name=name)["tools"]
        link.call("session.close", session=session)
        return found


def _name(tool: dict[str, Any]) -> str:
    return ".".join(filter(None, (tool["namespace"], tool["name"])))


def _in_full(tool: dict[str, Any]) -> str:
    lines = [printable(_name(tool))]
    for field in ("state", "reason", "origin", "exposure", "description"):
        for index, line in enumerate((tool[field] or "").splitlines()):
            lines.append(f"  {'' if index else field:13}{printable(line)}".rstrip())
    return "\n".join(lines)
