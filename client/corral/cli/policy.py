"""What the policy says: `corral policy show`, `explain` and `diff`, and `corral rules check`."""

import os
import textwrap
from argparse import Namespace
from typing import Any

from .._dial import dial
from .._display import print_json, print_table, printable, quoted
from .._wire import os_text
from . import _flags, _session

_BUILT_IN_DENIALS = ("credentials", "corral", "protected")


def _ask(options: Namespace, method: str, **params: object) -> Any:
    """Asks about the very session that `corral run` would open with these flags."""
    settings, grant = _session.settings(_flags.profile(options)), _flags.grant(options)
    with dial() as daemon:
        session = _session.open_session(daemon, settings, grant)
        answer = daemon.call(method, session=session, **params)
        daemon.call("session.close", session=session)
        return answer


def _print_facts(facts: dict[str, object]) -> None:
    for name, value in facts.items():
        if value:
            print(f"{name:14}{printable(value)}")


def _print_remarks(mark: str, remarks: list[dict[str, str]]) -> None:
    for each in remarks:
        print(printable(f"{mark} {each['key']} {quoted(each['value'])}: {each['why']}"))


def show(options: Namespace) -> int:
    shown = _ask(options, "policy.show")
    if options.json:
        print_json(shown)
        return 0
    calls = shown["syscalls"]
    facts = {"profile": shown["profile"]}
    if shown["base"] != shown["profile"]:
        facts["extends"] = shown["base"]
    facts["workspace"] = shown["workspace"]
    facts["sandbox"] = f"{shown['tier']}, Landlock ABI {shown['landlock_abi']}" if calls else "none"
    facts["requirements"] = ", ".join(shown["requirements"])
    if cgroup := shown["cgroup"]:
        controllers = ", ".join(cgroup["controllers"]) or "no controllers"
        facts["cgroup"] = f"{cgroup['path']} ({controllers})"
    _print_facts(facts)
    rules = shown["rules"] + shown["limits"]
    listed = [r for r in rules if r["key"] not in _BUILT_IN_DENIALS or r["state"] != "absent"]
    if listed:
        print()
        fields: tuple[str, ...] = ("key", "value", "state", "origin")
        print_table([f.upper() for f in fields], ([rule[f] for f in fields] for rule in listed))
    if left_out := len(rules) - len(listed):
        print(f"{left_out} more closed paths are built in, and absent here. --json lists them.")
    if shown["variables"]:
        print("\nYour variables that a rule decides about. Commands get the others as they are.")
        fields = ("name", "state", "origin")
        print_table(
            [f.upper() for f in fields], ([v[f] for f in fields] for v in shown["variables"])
        )
    if calls:
        print(f"\nAllowed system calls. Any other gives {calls['otherwise']}.")
        for group, names in calls["allowed"].items():
            print(f"  {group}")
            print(textwrap.indent(textwrap.fill(" ".join(names), 76), "    "))
        print("\nRefused by argument.")
        fields = ("call", "when", "error", "why")
        print_table([f.upper() for f in fields], ([r[f] for f in fields] for r in calls["refused"]))
    if shown["warnings"]:  # Last, where a terminal still shows them.
        print()
        _print_remarks("warning:", shown["warnings"])
    return 0


def explain(options: Namespace) -> int:
    target = options.target
    is_socket = options.operation == "connect" and "/" in target and "://" not in target
    if is_socket or options.operation in ("read", "write"):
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
        "note": found["note"],
    }
    if found["grant"]:
        facts["grant"] = _flags.spelled(found["grant"])
    elif not found["allowed"]:
        facts["no grant"] = found["grant_refused"] or "nothing that a session can be given helps"
    _print_facts(facts)
    return 0


def diff(options: Namespace) -> int:
    old, new = _flags.profile_name(options.old), _flags.profile_name(options.new)
    with dial() as daemon:
        # With no environment it needs no sandbox, which a CI machine may not be able to make.
        session = _session.open_session(
            daemon, _session.settings(None) | {"environments": []}, None
        )
        found = daemon.call("policy.diff", session=session, old=old, new=new)
        daemon.call("session.close", session=session)
    if options.json:
        print_json(found)
        return int(bool(found["wider"]))
    for mark, key, one, other in (
        ("+", "wider", options.new, options.old),
        ("-", "narrower", options.old, options.new),
    ):
        amount = "more" if found[key] else "no more"
        print(printable(f"{one} allows {amount} than {other}{':' if found[key] else '.'}"))
        _print_remarks(mark, found[key])
    return int(bool(found["wider"]))


def check_rules(options: Namespace) -> int:
    argv = options.argv
    command = {"argv": list(map(os_text, argv))} if argv else {"script": os_text(options.script)}
    files = [os_text(os.path.abspath(path)) for path in options.rules] if options.rules else None
    with dial() as daemon:
        judged = daemon.call("rules.check", files=files, **command)
    if options.json:
        print_json(judged)
        return 0
    undecided = "not every command is certainly allowed" if judged["matches"] else "no rule matches"
    print(f"{judged['decision'] or 'undecided'}: {printable(judged['reason'] or undecided)}")
    if judged["dangerous"]:
        print("dangerous: from a model, it needs an approval")
    if judged["unsandboxed"]:
        print("unsandboxed: it may leave the sandbox with no question")
    if judged["matches"]:
        print()
        print_table(
            ["DECISION", "PREFIX", "ORIGIN", "JUSTIFICATION"],
            (
                [
                    match["decision"],
                    " ".join(map(quoted, match["prefix"])),
                    match["origin"],
                    match["justification"] or None,
                ]
                for match in judged["matches"]
            ),
        )
    return 0
