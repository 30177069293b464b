"""Tries commands for real, in scratch folders: what `doctor` and `policy test` share."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _wire, paths
from .._wire import SimpleConnection
from ..errors import CorralError
from . import _session

MAX_OUTPUT = 64 << 20
_IN_THE_HOME = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")


@dataclass
class Outcome:
    exit_code: int
    timed_out: bool
    stdout: str
    stderr: str
    denials: list[dict[str, Any]]


def clean_up_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


class Scratch:
    """A workspace, a home, and a folder outside both."""

    def __init__(self, root: Path, purpose: str) -> None:
        self.root = root
        self._purpose = purpose
        self.workspace, self.home, self.outside = root / "work", root / "home", root / "outside"
        for folder in (self.workspace, self.home, self.outside):
            folder.mkdir()

    @contextmanager
    def session(
        self,
        daemon: SimpleConnection,
        profile: object,
        grant: object = None,
        *,
        workspace: Path | None = None,
        home: Path | None = None,
        variables: dict[str, str] | None = None,
        trace: bool = False,
    ) -> Iterator[str]:
        """When the block ends, all of the session's processes are gone."""
        settings = _session.settings(profile, str(workspace or self.workspace))
        env = {k: v for k, v in settings["env"].items() if home or k not in _IN_THE_HOME}
        settings["env"] = env | {"HOME": _wire.os_text(home or self.home)} | (variables or {})
        settings |= {"purpose": self._purpose, "trace": trace}
        session = _session.open_session(daemon, settings, grant)
        # A workspace's cache is meant to last, but nobody will see this workspace again.
        cache = None if workspace else daemon.call("policy.show", session=session)["cache"]
        try:
            yield session
        finally:
            daemon.call("session.close", session=session)
            if cache:
                _remove(cache)


@contextmanager
def scratch(purpose: str) -> Iterator[Scratch]:
    """`purpose` marks its sessions in the audit log."""
    # Not in /tmp, which the sandbox replaces: what is outside must be there to be denied.
    parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else paths.cache_folder()
    os.makedirs(parent, exist_ok=True)
    root = os.path.realpath(tempfile.mkdtemp(prefix="corral-trial-", dir=parent))
    try:
        yield Scratch(Path(root), purpose)
    finally:
        _remove(root)


def _remove(top: str) -> None:
    """Commands leave read-only folders behind, and links, which are never followed."""
    for folder, names, _ in os.walk(top):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)


def run(daemon: SimpleConnection, session: str, argv: Sequence[str], timeout: float) -> Outcome:
    words = list(map(_wire.os_text, argv))
    start = daemon.send("process.start", session=session, argv=words, timeout=timeout, stream=True)
    output = {"stdout": bytearray(), "stderr": bytearray()}
    started, end = False, None
    while not (started and end):
        message = daemon.receive()
        if message[:2] == [_wire.RESPONSE, start]:
            if message[2] is not None:
                raise _wire.error_from(message[2])
            started = True
        elif message[1] == "event" and message[2][0]["session"] == session:
            event = message[2][0]
            if event["type"] == "exec.end":
                end = event
            elif event["type"] == "exec.output":
                output[event["stream"]] += event["data"]
                if sum(map(len, output.values())) > MAX_OUTPUT:
                    raise CorralError("limit", f"the output is over {MAX_OUTPUT >> 20} MiB")
    stdout, stderr = (data.decode(errors="surrogateescape") for data in output.values())
    return Outcome(end["exit_code"], end["timed_out"], stdout, stderr, end["denials"])
