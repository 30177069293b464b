"""The whole command line. A command's module is imported only when the command runs.

Each command sets the default `main`, as MODULE.FUNCTION. It may also set `check`, for what
argparse cannot express, and the exit statuses `failure` and `misuse`.
"""

import re
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import NoReturn

from ..version import VERSION
from ._flags import LIST_FLAGS
from .run import OWN_FAILURE

AddCommand = Callable[..., ArgumentParser]

CANNOT_TEST = 2
_POLICIES = ["on-request", "on-failure", "untrusted", "never"]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.get_default("misuse") or 2, f"{self.prog}: error: {message}\n")


def parse(arguments: list[str]) -> Namespace:
    parser = Parser(prog="corral", description="Run commands in a sandbox, and manage the daemon.")
    parser.add_argument("--version", action="version", version=f"corral {VERSION}")
    parser.set_defaults(failure=1, check=None, parser=parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for family in (
        _run,
        _sessions,
        _undo,
        _cache,
        _daemon,
        _processes,
        _tools,
        _doctor,
        _policy,
        _rules,
        _audit,
        _setup,
        _mcp,
        _exec_server,
        _completion,
        _login,
    ):
        family(commands.add_parser)
    if not arguments:
        parser.exit(2, parser.format_help())
    paths: list[str] = []
    if arguments[0] == "undo" and "--" in arguments:  # argparse would take one for the checkpoint.
        at = arguments.index("--")
        arguments, paths = arguments[:at], arguments[at + 1 :]
    parser.set_defaults(paths=paths)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    if "argv" in options and options.argv[:1] == ["--"]:
        del options.argv[0]
    return options


def execute(options: Namespace) -> int:
    """Runs the command, and returns its exit status."""
    if options.check:
        options.check(options)
    module, function = options.main.split(".")
    status: int = getattr(import_module(f".{module}", __package__), function)(options)
    return status


def _run(add: AddCommand) -> None:
    parser = add(
        "run",
        help="run a command in the sandbox",
        usage="%(prog)s [options] -- ARGV...",
        description="Run a command in the sandbox, with the current folder as its workspace.",
        allow_abbrev=False,
    )
    _add_profile_flags(parser)
    parser.add_argument("--tty", action="store_true", help="give the command a terminal")
    parser.add_argument(
        "--trace", action="store_true", help="report every denial, also those that it hides"
    )
    parser.add_argument(
        "--session", metavar="NAME", type=filled, help="join a session that lasts, or open it"
    )
    parser.add_argument(
        "--save", action="store_true", help="keep what the flags allow, for this workspace"
    )
    parser.add_argument("--quiet", action="store_true", help="explain no denial, and ask nothing")
    _add_command(parser)
    parser.set_defaults(main="run.main", failure=OWN_FAILURE, misuse=OWN_FAILURE)


def _sessions(add: AddCommand) -> None:
    family = add("sessions", help="list or close the sessions of `run --session`")
    _add_json_flag(family)
    family.set_defaults(main="sessions.show")
    parser = family.add_subparsers(metavar="ACTION").add_parser(
        "close", help="end one, and all that runs in it"
    )
    parser.add_argument("name", metavar="NAME", type=filled)
    parser.set_defaults(main="sessions.close")


def _completion(add: AddCommand) -> None:
    parser = add("completion", help="print a completion script for a shell")
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.set_defaults(main="completion.main")


def _undo(add: AddCommand) -> None:
    parser = add("history", help="list the calls that changed the current folder")
    _add_json_flag(parser)
    parser.set_defaults(main="undo.history")

    since = "as shown by `corral history`, or a label; default: the latest call"
    parser = add("diff", help="show what has changed since a checkpoint")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", nargs="?", type=filled, help=since)
    parser.set_defaults(main="undo.diff")

    parser = add(
        "undo",
        help="take back what calls changed in the current folder",
        usage="%(prog)s [CHECKPOINT] [--dry-run] [--force] [-- PATH...]",
        description="Take back every call since CHECKPOINT, or only what they did to each PATH.",
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT", nargs="?", type=filled, help=since)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be restored")
    parser.add_argument(
        "--force", action="store_true", help="also overwrite files that were changed again since"
    )
    parser.set_defaults(main="undo.undo")


def _cache(add: AddCommand) -> None:
    parser = add("cache", help="list or remove the workspaces' caches")
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    parser = actions.add_parser("list", help="show each workspace's cache and its size")
    _add_json_flag(parser)
    parser.set_defaults(main="cache.show")

    parser = actions.add_parser(
        "prune", help="remove those of deleted workspaces, and the oldest beyond the limit"
    )
    parser.add_argument("--all", action="store_true", help="remove every one that is not in use")
    _add_json_flag(parser)
    parser.set_defaults(main="cache.prune")


def _daemon(add: AddCommand) -> None:
    parser = add("serve", help="run the daemon in the foreground")
    parser.add_argument(
        "--stdio", action="store_true", help="serve only stdin and stdout, as for a `via` program"
    )
    parser.set_defaults(main="daemon.serve")

    parser = add("stop", help="stop the daemon and all that it runs")
    parser.add_argument(
        "--drain", action="store_true", help="first give what runs some time to finish"
    )
    _add_json_flag(parser)
    parser.set_defaults(main="daemon.stop")

    parser = add("status", help="show the daemon, its sessions and its tools")
    _add_json_flag(parser)
    parser.set_defaults(main="daemon.status")


def _processes(add: AddCommand) -> None:
    parser = add("ps", help="list the processes of all sessions")
    parser.add_argument("-a", "--all", action="store_true", help="include those that have exited")
    _add_json_flag(parser)
    parser.set_defaults(main="daemon.ps")

    parser = add("kill", help="end a process and all its descendants")
    parser.add_argument("id", metavar="ID", type=int, help="as shown by `corral ps`")
    _add_json_flag(parser)
    parser.set_defaults(main="daemon.kill")

    parser = add(
        "attach",
        help="watch or take over a process's terminal",
        description="Show a process's terminal. Typing takes it over, and Ctrl-] detaches.",
    )
    parser.add_argument("id", metavar="ID", type=int, help="as shown by `corral ps`")
    parser.add_argument("--watch", action="store_true", help="never send it a key")
    parser.set_defaults(main="attach.main")


def _tools(add: AddCommand) -> None:
    parser = add("tools", help="list the tools, and why each is there or not")
    parser.add_argument("--explain", metavar="NAME", help="only this tool or namespace, in full")
    parser.add_argument(
        "--session", metavar="ID", help="default: a temporary one in the current folder"
    )
    _add_json_flag(parser)
    parser.set_defaults(main="daemon.tools")


def _login(add: AddCommand) -> None:
    for name, main, help in (
        ("login", "login.log_in", "log in to an MCP server of config.toml, with OAuth"),
        ("logout", "login.log_out", "revoke and delete an MCP server's tokens"),
    ):
        parser = add(name, help=help)
        parser.add_argument("server", metavar="SERVER")
        parser.set_defaults(main=main)


def _doctor(add: AddCommand) -> None:
    parser = add("doctor", help="try each guarantee of the sandbox on this host")
    parser.description = "With --profile, or an option that adds to one, try that profile's rules."
    _add_profile_flags(parser)
    _add_json_flag(parser)
    parser.set_defaults(main="doctor.main", failure=CANNOT_TEST)


def _policy(add: AddCommand) -> None:
    family = add("policy", help="show, explain, compare, test and learn profiles")
    actions = family.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, help: str) -> ArgumentParser:
        parser = actions.add_parser(name, help=help, allow_abbrev=False)
        _add_profile_flags(parser)
        _add_json_flag(parser)
        return parser

    action("show", "the resolved profile and the system calls").set_defaults(main="policy.show")

    parser = action("explain", "whether one operation is allowed, and why")
    parser.add_argument("operation", choices=["read", "write", "connect", "env"])
    parser.add_argument(
        "target", metavar="TARGET", type=filled, help="a path, HOST:PORT or variable"
    )
    parser.set_defaults(main="policy.explain")

    parser = actions.add_parser("diff", help="what B allows that A does not; exits with 1 if any")
    parser.add_argument("old", metavar="A", type=filled, help="the profile as it was: NAME or FILE")
    parser.add_argument("new", metavar="B", type=filled, help="the profile as it would be")
    _add_json_flag(parser)
    parser.set_defaults(main="policy.diff", failure=CANNOT_TEST)

    parser = action("test", "run commands under a profile, and check their outcomes")
    parser.add_argument("file", metavar="FILE", help="the tests, in TOML")
    parser.add_argument("--junit", metavar="XML", help="also write a JUnit report there")
    parser.set_defaults(main="policy_test.main", failure=CANNOT_TEST)

    parser = action("learn", "trace a command, and print the profile that it would need")
    parser.usage = "%(prog)s [options] -- ARGV..."
    _add_command(parser)
    parser.set_defaults(main="learn.main", failure=CANNOT_TEST)


def _rules(add: AddCommand) -> None:
    family = add("rules", help="check a command against the rules")
    actions = family.add_subparsers(dest="action", metavar="ACTION", required=True)
    parser = actions.add_parser(
        "check",
        help="what the rules make of a command, which is not run",
        usage="%(prog)s [options] (--script TEXT | -- ARGV...)",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--rules",
        metavar="FILE",
        type=filled,
        action="append",
        help="only these files, and not yours and the administrator's",
    )
    parser.add_argument("--script", metavar="TEXT", help="a shell script, as a model would send it")
    _add_json_flag(parser)
    parser.add_argument(
        "argv", metavar="ARGV", nargs=REMAINDER, help="the program and its arguments"
    )

    def check(options: Namespace) -> None:
        if bool(options.argv) == (options.script is not None):
            parser.error("give either a command or --script")

    parser.set_defaults(main="policy.check_rules", check=check)


def _audit(add: AddCommand) -> None:
    parser = add("audit", help="read, summarise or verify the audit log")
    parser.add_argument(
        "action",
        nargs="?",
        choices=["summary", "verify"],
        help="a page for each session, or a check that no record was removed or altered",
    )
    parser.add_argument("--workspace", metavar="DIR", type=filled, help="only sessions in there")
    parser.add_argument("--unsandboxed", action="store_true", help="only what ran with no sandbox")
    parser.add_argument("--session", metavar="ID", help="only this session")
    parser.add_argument("--call", metavar="ID", help="only this call")
    parser.add_argument("--type", action="append", help="only records of this type; repeatable")
    parser.add_argument(
        "--since", metavar="WHEN", type=moment, help="30s, 10m, 2h, 7d, or an ISO 8601 date or time"
    )
    parser.add_argument("-n", "--last", metavar="N", type=count, help="only the last N that match")
    parser.add_argument("-f", "--follow", action="store_true", help="go on as the log grows")
    parser.add_argument("--file", metavar="PATH", type=filled, help="a log other than your own")
    parser.add_argument("--json", action="store_true", help="print a JSON object a line")
    parser.add_argument("--all", action="store_true", help="with summary: leave nothing out")
    parser.add_argument(
        "--head", metavar="HASH", type=filled, help="with verify: an earlier head, to look for"
    )

    def check(options: Namespace) -> None:
        filters = ["session", "call", "type", "since", "last", "workspace", "unsandboxed"]
        unused = {
            None: ["all", "head"],
            "summary": ["follow", "head"],
            "verify": [*filters, "follow", "all"],
        }
        for name in unused[options.action]:
            if getattr(options, name) is not parser.get_default(name):
                parser.error(f"--{name} does not go with {options.action or 'a list of records'}")

    parser.set_defaults(main="audit.main", check=check)


def _mcp(add: AddCommand) -> None:
    parser = add(
        "mcp", help="serve the tools to an MCP client, on stdin and stdout", allow_abbrev=False
    )
    _add_profile_flags(parser)
    parser.add_argument(
        "--cwd",
        metavar="DIR",
        type=filled,
        help="the workspace; default: the current folder",
    )
    parser.add_argument(
        "--approval",
        metavar="POLICY",
        choices=_POLICIES,
        default=_POLICIES[0],
        help="when to ask the user: %(choices)s; default: %(default)s",
    )
    parser.add_argument(
        "--keep-cwd", action="store_true", help="start each command where the last one ended"
    )
    parser.set_defaults(main="mcp.main")


def _exec_server(add: AddCommand) -> None:
    parser = add(
        "exec-server", help="run Codex's own tools, on stdin and stdout", allow_abbrev=False
    )
    _add_profile_flags(parser)
    parser.add_argument("--cwd", metavar="DIR", type=filled, help="the workspace; default: Codex's")
    parser.set_defaults(main="exec_server.main")


def _setup(add: AddCommand) -> None:
    parser = add("setup", help="put the tools of Codex or Claude Code in the sandbox")
    parser.description = "Configure an agent so that its commands and edits run in the sandbox."
    parser.add_argument("agent", choices=["codex", "claude"])
    parser.add_argument("--print", action="store_true", help="only show what would change")
    parser.add_argument("--remove", action="store_true", help="take the configuration back")
    _add_profile_flags(parser)
    parser.set_defaults(main="setup.main")


def _add_command(parser: ArgumentParser) -> None:
    parser.add_argument("--timeout", metavar="S", type=seconds, help="end it after S seconds")
    parser.add_argument(
        "argv", metavar="ARGV", nargs=REMAINDER, help="the program and its arguments"
    )

    def check(options: Namespace) -> None:
        if not options.argv:
            parser.error("a command is required")

    parser.set_defaults(check=check)


def _add_profile_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--profile", metavar="NAME|FILE", type=filled, help="a FILE has a slash or ends in .toml"
    )
    for (_, key), (flag, metavar, help) in LIST_FLAGS.items():
        parser.add_argument(
            flag, dest=key, metavar=metavar, type=filled, action="append", default=[], help=help
        )
    parser.add_argument(
        "--allow",
        dest="sets",
        metavar="SET,...",
        type=filled,
        action="append",
        default=[],
        help="also allow what pypi, npm, cargo, go, maven or conda downloads from",
    )
    parser.add_argument(
        "--publish",
        metavar="PORT",
        type=port,
        action="append",
        help="show the sandbox's PORT on the host's loopback",
    )
    parser.add_argument("--git-commit", action="store_true", help="also allow `git commit`")


def _add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


# The types of values. argparse shows a function's name in its error message.


def filled(text: str) -> str:
    """An unset shell variable must not turn into the current folder or the default profile."""
    if not text:
        raise ArgumentTypeError("it cannot be empty")
    return text


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < float("inf"):
        raise ValueError(text)
    return value


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise ArgumentTypeError(f"{text!r} is not a port number from 1 to 65535")
    return int(text)


def moment(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        message = f"{text!r} is not a span such as 10m, or a time such as 2030-01-31T09:00"
        raise ArgumentTypeError(message) from None


def count(text: str) -> int:
    value = int(text)
    if not 0 <= value <= sys.maxsize:
        raise ValueError(text)
    return value
