"""`corral run`. Its start-up time is part of every command's, so it imports little."""

import os

from .._dial import dial
from .._display import complain
from .._wire import SimpleConnection, os_text
from ..errors import CorralError
from . import _session
from ._relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any, NoReturn

OWN_FAILURE = 125
LAUNCH_FAILURES = {"not_executable": 126, "command_not_found": 127}
IDLE_SECONDS = 3600
_AGENTS = ("claude", "codex", "opencode", "gemini")  # Their profiles run full-screen programs.
# It asks about a host. A `prompt` rule refuses, as with no terminal.
_ASKING = {"granular": {"sandbox_approval": True}}


class Run:
    # What the flags leave as it is.
    profile: "Any" = None
    grant: "dict[str, Any] | None" = None
    writes: "list[str | bytes] | None" = None  # They are in `profile` too.
    name: str | None = None
    timeout: float | None = None
    tty = trace = quiet = save = False

    def __init__(self, argv: list[str]) -> None:
        self.argv = argv

    def run(self) -> "NoReturn":
        daemon = dial()
        may_ask = not self.quiet and _is_attended()
        command: dict[str, object] = {"argv": [os_text(argument) for argument in self.argv]}
        if self.timeout:
            command["timeout"] = self.timeout
        session = self._open(daemon, command, may_ask)
        relay = Relay(daemon, session, self.tty, may_ask=may_ask, closes=not self.name)
        try:
            status = relay.run(command)
        except CorralError as error:
            complain(error.message)
            status = LAUNCH_FAILURES.get(error.code, OWN_FAILURE)
            if error.code == "command_not_found" and _is_for_a_shell(self.argv[0]):
                complain("no shell reads the command. For that, use: corral run -- sh -c '...'")
        if relay.end:
            self._report(relay.end)
            if may_ask and 0 < status < 128 and relay.end["denials"]:
                self._offer_retry(daemon, relay, relay.end)
        # The relay's threads are blocked in system calls, and nothing is buffered.
        os._exit(status)

    def _settings(self) -> "dict[str, Any]":
        settings = _session.settings(self.profile)
        if "/" in self.argv[0]:  # It may lie in the private home, and the user has named it.
            program = os.path.join(_session.current_folder(), self.argv[0])
            settings["env"]["CORRAL_PROGRAM"] = os_text(program)
        if self.trace:
            settings["trace"] = True
        return settings

    def _open(self, daemon: SimpleConnection, command: dict[str, object], may_ask: bool) -> str:
        settings = self._settings()
        if self.name:
            command |= {"cwd": settings["cwd"], "session_env": settings["env"]}
            settings["linger"] = _idle_seconds()
        # A later run in a named session may have a terminal.
        asking = {"approval": _ASKING} if may_ask or self.name else {}
        try:
            session = self._enter(daemon, settings | asking)
        except CorralError as error:
            if not (asking and error.code == "forbidden"):
                raise
            session = self._enter(daemon, settings)  # Requirements may allow no questions.
        grant = self.grant or {}
        if self.writes and (self.name or self.save):
            grant = grant | {"files": {**grant.get("files", {}), "write": self.writes}}
        if grant:
            daemon.call("session.grant", session=session, grant=grant, save=self.save)
        return session

    def _enter(self, daemon: SimpleConnection, settings: "dict[str, Any]") -> str:
        if not self.name:
            return self._opened(daemon.call("session.open", **settings))
        if not _is_session_name(self.name):
            rule = "up to 100 letters, digits and _ . @ : -, and begins with a letter or digit"
            raise CorralError("invalid_params", f"a session's name has {rule}: not {self.name!r}")
        joined = daemon.call("session.join", name=self.name, settings=settings)
        workspace, here = os.fsdecode(joined["cwd"]), _session.current_folder()
        asked = self.profile and _extended(self.profile)
        problem = None
        if not f"{here}/".startswith(f"{workspace.rstrip('/')}/"):
            problem = f"has the workspace {workspace}"
        elif asked and asked != _extended(joined["profile"]):
            problem = f"has the profile {_extended(joined['profile'])}"
        elif self.trace and not joined["trace"]:
            problem = "was opened without --trace"
        if problem:
            remedy = f"Choose another name, or end it with `corral sessions close {self.name}`"
            raise CorralError("invalid_params", f"the session {self.name} {problem}. {remedy}")
        return self._opened(joined)

    def _opened(self, answer: "dict[str, Any]") -> str:
        """Hooks and tools play no part in a run, so only the warnings about rules are shown."""
        if not self.quiet:
            for warning in answer.get("rule_warnings", ()):
                complain(warning)
        session: str = answer["session"]
        return session

    def _report(self, end: "dict[str, Any]") -> None:
        """What Corral has to add to the command's own output."""
        if end["timed_out"] and os.isatty(2):
            complain(f"the command was ended at its timeout of {self.timeout:g} s")
        if end["background"] and not (self.name or self.quiet) and os.isatty(2):
            complain("what the command left running was ended. To keep it, add --session NAME")
        if end["exit_code"] and not self.quiet and any(map(_names_descriptor, self.argv)):
            complain(
                "the command gets only stdin, stdout and stderr. "
                "Put <(...) inside it, as in: corral run -- bash -c '...'"
            )
        if end.get("limit"):
            complain(end["limit"]["message"])
        if not (self.trace or end["denials"] or end["created"] or end["notices"]):
            return
        from . import _flags

        lines = [] if self.quiet else list(_flags.hints(end))
        if self.trace and not end["denials"] and not end["error"]:
            lines.append("nothing was denied")
        if not self.quiet:
            lines += _flags.warnings(end)
        lines += _flags.notices(end | {"denials": []} if self.quiet else end)
        for line in lines:
            complain(line)

    def _offer_retry(self, daemon: SimpleConnection, relay: Relay, end: "dict[str, Any]") -> None:
        from . import _asking, _flags

        grant = _asking.lacking(end)
        if not (grant and _is_attended()):
            return
        question = f"Run it again from its start, with {_flags.spelled(grant)}?"
        answer = _asking.ask(question, relay.listen)
        if answer == "always":
            session = _session.open_session(daemon, self._settings(), None)
            daemon.call("session.grant", session=session, grant=grant, save=True)
        if answer != "no":
            _asking.run_again(_flags.flags_for(grant))


def main(options: "Namespace") -> "NoReturn":
    from . import _flags

    run = Run(options.argv)
    run.grant, run.writes = _flags.grant(options), _flags.written(options)
    run.profile = _flags.profile(options)
    run.name, run.timeout, run.tty = options.session, options.timeout, options.tty
    if options.profile in _AGENTS and os.isatty(0) and os.isatty(1):
        run.tty = True
    run.trace, run.quiet, run.save = options.trace, options.quiet, options.save
    if run.save and not (run.grant or run.writes):
        raise CorralError("invalid_params", "--save keeps flags such as --allow, and none is given")
    run.run()


def run_if_plain(arguments: list[str]) -> None:
    """The commonest forms have little to parse, and argparse takes as long as the sandbox."""
    match arguments:
        case ["run", "--", _, *_]:
            Run(arguments[2:]).run()
        case ["run", "--session", name, "--", _, *_] if name[:1].isalnum():
            run = Run(arguments[4:])
            run.name = name
            run.run()


def _extended(profile: "Any") -> object:
    """A profile's name or file, without what `--write` has added."""
    return profile.get("extends", "workspace") if isinstance(profile, dict) else profile


def _is_session_name(name: str) -> bool:
    """The daemon checks it too, but answers with a regular expression."""
    is_plain = all(each.isalnum() or each in "_.@:-" for each in name)
    return is_plain and len(name) <= 100 and name[0] not in ".@:-"


def _idle_seconds() -> float:
    text = os.environ.get("CORRAL_SESSION_SECONDS") or str(IDLE_SECONDS)
    try:
        return float(text)
    except ValueError:
        message = f"CORRAL_SESSION_SECONDS must be a number of seconds, not {text!r}"
        raise CorralError("invalid_params", message) from None


def _is_attended() -> bool:
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # Its input is no terminal, or not its own.
        return False


def _names_descriptor(argument: str) -> bool:
    """Whether it is what the caller's shell makes of `<(...)`."""
    for folder in ("/dev/fd/", "/proc/self/fd/"):
        _, found, number = argument.rpartition(folder)
        if found and number.isdecimal() and number not in ("0", "1", "2"):
            return os.path.exists(folder + number)
    return False


def _is_for_a_shell(program: str) -> bool:
    return program in ("cd", "export", "source") or not set(program).isdisjoint(" =|&;<>")
