"""The command line. Each module of `FAMILIES` registers its own commands."""

import argparse
import sys
from typing import NoReturn

from ..version import VERSION
from . import attach, audit, daemon, doctor, mcp, policy, processes, rules, run, tools

FAMILIES = [run, daemon, processes, attach, tools, doctor, policy, rules, audit, mcp]


class Parser(argparse.ArgumentParser):
    """A command sets the default `main`, and may set the statuses `failure` and `misuse`."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.get_default("misuse") or 2, f"{self.prog}: error: {message}\n")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(prog="corral", description="Run commands in a sandbox, and manage the daemon.")
    parser.add_argument("--version", action="version", version=f"corral {VERSION}")
    parser.set_defaults(failure=1)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for family in FAMILIES:
        family.register(commands)
    if not arguments:
        parser.exit(2, parser.format_help())
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return options
