"""`corral policy show`, `explain`, `test` and `learn`."""

import os
import textwrap
from argparse import ArgumentParser, Namespace
from typing import Any

from .._dial import dial
from .._wire import os_text
from . import _flags, _session
from ._report import Commands, add_json_flag, print_json, print_table
from ._text import printable

CANNOT_TEST = 2
_BUILT_IN_DENIALS = ("credentials", "corral")


def register(commands: Commands) -> None:
    family = commands.add_parser("policy", help="show, explain, test and learn a profile")
    actions = family.add_subparsers(dest="action", metavar="ACTION", required=True)

    def add(name: str, help: str) -> ArgumentParser:
        parser: ArgumentParser = actions.add_parser(name, help=help, allow_abbrev=False)
        _flags.add_to(parser)
        add_json_flag(parser)
        return parser

    add("show", "the resolved profile and the system calls").set_defaults(main=show)

    parser = add("explain", "whether one operation is allowed, and why")
    parser.add_argument("operation", choices=["read", "write", "connect"])
    parser.add_argument("target", metavar="TARGET", type=_flags.filled, help="a path or HOST:PORT")
    parser.set_defaults(main=explain)

    parser = add("test", "run commands under a profile, and check their outcomes")
    parser.add_argument("file", metavar="FILE", help="the tests, in TOML")
    parser.add_argument("--junit", metavar="XML", help="also write a JUnit report there")
    parser.set_defaults(main=test, failure=CANNOT_TEST)

    learner = add("learn", "trace a command, and print the profile that it would need")
    learner.usage = "%(prog)s [options] -- ARGV..."
    _flags.add_command_to(learner)

    def learn(options: Namespace) -> int:
        from .learn import learn

        options.argv = _flags.command(learner, options)
        learn(options)

    learner.set_defaults(main=learn, failure=CANNOT_TEST)


def _ask(options: Namespace, method: str, **params: object) -> Any:
    """Asks about the very session that `corral run` would open with these flags."""
    settings, grant = _session.settings(_flags.profile(options)), _flags.grant(options)
    with dial() as link:
        session = _session.begin(link, settings, grant)
        answer = link.call(method, session=session, **params)
        link.call("session.close", session=session)
        return answer


def _print_facts(facts: dict[str, object]) -> None:
    for name, value in facts.items():
        if value:
            print(f"{name:14}{printable(value)}")


def show(options: Namespace) -> int:
    shown = _ask(options, "policy.show")
    if options.json:
        print_json(shown)
        return 0
    calls = shown["syscalls"]
    _print_facts(
        {
            "profile": shown["profile"],
            "extends": shown["base"] != shown["profile"] and shown["base"],
            "workspace": shown["workspace"],
            "sandbox": f"{shown['tier']}, Landlock ABI {shown['landlock_abi']}"
            if calls
            else "none",
            "requirements": ", ".join(shown["requirements"]),
            "cgroup": (cgroup := shown["cgroup"])
            and f"{cgroup['path']} ({', '.join(cgroup['controllers']) or 'no controllers'})",
        }
    )
    rules = shown["rules"] + shown["limits"]
    listed = [r for r in rules if r["key"] not in _BUILT_IN_DENIALS or r["state"] != "absent"]
    if listed:
        print()
        fields = ("key", "value", "state", "origin")
        print_table([f.upper() for f in fields], ([rule[f] for f in fields] for rule in listed))
    if left_out := len(rules) - len(listed):
        print(f"{left_out} more denied paths are built in, and absent here. --json lists them.")
    if calls:
        print(f"\nAllowed system calls. Any other gives {calls['otherwise']}.")
        for group, names in calls["allowed"].items():
            print(f"  {group}")
            print(textwrap.indent(textwrap.fill(" ".join(names), 76), "    "))
        print("\nRefused by argument.")
        fields = ("call", "when", "error", "why")
        print_table([f.upper() for f in fields], ([r[f] for f in fields] for r in calls["refused"]))
    return 0


def explain(options: Namespace) -> int:
    target = options.target
    if options.operation != "connect" or ("/" in target and "://" not in target):
        target = os.path.join(_session.current_folder(), os.path.expanduser(target))
    found = _ask(options, "policy.explain", operation=options.operation, target=os_text(target))
    if options.json:
        print_json(found)
        return 0
    verdict = "allowed" if found["allowed"] else "denied"
    what = f"{found['operation']} {found['target']}"
    facts = {
        verdict: f"{what}, but not the host's" if found["private"] else what,
        "rule": found["rule"],
        "because": found["origin"],
    }
    if found["grant"]:
        facts["grant"] = _flags.spelled(found["grant"])
    elif not found["allowed"]:
        facts["no grant"] = found["grant_refused"] or "nothing that a session can be given helps"
    _print_facts(facts)
    return 0


def test(options: Namespace) -> int:
    from .policy_test import main

    return main(options)
