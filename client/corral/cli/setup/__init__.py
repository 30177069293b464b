"""`corral setup`: checks the sandbox, changes an agent's settings, and shows what changed."""

import os
import sys
from argparse import Namespace

from ..._display import complain, printable
from ...errors import CorralError
from .. import _flags
from . import claude, codex
from .settings import Change, Record

_AGENTS = {"claude": claude, "codex": codex}


def main(options: Namespace) -> int:
    agent = _AGENTS[options.agent]
    flags = _server_flags(options)
    if options.remove and flags:
        raise CorralError("invalid_params", f"--remove does not go with {flags[0]}")
    argv = None if options.remove else [*_own_command(), *agent.SERVER, *flags]
    record = Record()
    changes = [Change(settings, record, argv) for settings in agent.files()]
    for change in () if options.print else changes:
        change.require_writable()
    if argv and not options.print:
        agent.check(argv)
    # The first file turns the agent's own tools off, so it is the last to be taken back.
    for change in reversed(changes) if options.remove else changes:
        if not options.print:
            change.save()
        for line in change.diff():
            print(printable(line))
    is_changed = any(change.new != change.old for change in changes)
    if options.print:
        complain("nothing was written" if is_changed else "nothing would change")
    elif options.remove:
        print(f"{agent.NAME} {'no longer uses' if is_changed else 'was not set up for'} Corral.")
    else:
        print("Checked: a command runs in the sandbox, and cannot write outside it.")
        print(f"{agent.NAME} {'uses Corral from its next start' if is_changed else 'is set up'}.")
        print(f"To take this back: corral setup {options.agent} --remove")
    sys.stdout.flush()
    for warning in agent.warnings() if argv else ():
        complain(warning)
    return 0


def _own_command() -> list[str]:
    """Absolute, as the agent's PATH may lack Corral or begin in the workspace."""
    if os.path.basename(sys.argv[0]) == "corral":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-P", "-m", "corral"]  # Without -P it would import from the workspace.


def _server_flags(options: Namespace) -> list[str]:
    """The profile's flags again, with paths that hold in any folder."""
    words: list[str | bytes] = []
    if options.profile:
        words += "--profile", _flags.profile_name(options.profile)
    grant = _flags.grant(options)
    grant.setdefault("files", {})["write"] = _flags.written(options)
    for (section, key), (flag, _, _) in _flags.LIST_FLAGS.items():
        for value in grant.get(section, {}).get(key, ()):
            words += flag, value
    for port in options.publish or ():
        words += "--publish", str(port)
    if options.git_commit:
        words.append("--git-commit")
    return list(map(os.fsdecode, words))
