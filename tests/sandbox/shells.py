"""Runs a script both ways: in a fork of the loaded shell, and by plain exec."""

import difflib
import re
import shutil
from typing import NamedTuple

import pytest

from harness import RpcError

BASH = "/bin/bash"
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat.
# It keeps the first `$_`, and starts no process.
_MARK = 'first=$_; read -r mark </proc/$$/stat; echo "$mark" >mark; unset mark\n'
# Another test's scratch folder may renew the view, and a keeper with another shell loaded retires.
_ATTEMPTS = 200
# The proxy's password, and the pid by which a shell names a child that was killed.
_OWN_TO_EACH_RUN = re.compile(rb"(?<=//corral:)[0-9a-f]+| +\d+(?= Killed| Terminated)")


class Ran(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes


class Start(NamedTuple):
    forked: bool
    keeper: int
    ran: Ran


def installed(name):
    return shutil.which(name, path="/bin") or pytest.skip(f"{name} is not installed")


def run(session, *argv, data=None, **params):
    # The id of a call is among its variables.
    id = session.start(*argv, stdin=data is not None, call_id="the-same", **params)
    if data is not None:
        try:
            session.call("process.write", process_id=id, data=data, close_stdin=True)
        except RpcError as error:
            assert error.code == "stdin_closed"  # It has ended without reading.
    code = session.call("process.wait", process_id=id)["exit_code"]
    stderr = b"" if params.get("tty") else _read(session, id, "stderr")
    return Ran(code, _read(session, id, "stdout"), stderr)


def _read(session, id, stream):
    data = b""
    while True:
        read = session.call("process.read", process_id=id, stream=stream, offset=len(data), wait=30)
        data += read["data"]
        if read["eof"]:
            return _OWN_TO_EACH_RUN.sub(b"", data)


def _difference(forked, execed):
    lines = (re.split(r"\\n|\\x00", repr(ran)) for ran in (forked, execed))
    return "\n".join(difflib.unified_diff(*lines, "forked", "execed", n=1, lineterm=""))


class Shells:
    def __init__(self, session, workspace):
        self.session = session
        self._mark = workspace / "mark"

    def start(self, script="", *arguments, shell=BASH, through=(), **params):
        """Once, in whichever way the keeper chooses."""
        self._mark.unlink(missing_ok=True)
        ran = run(self.session, *through, shell, "-c", _MARK + script, *arguments, **params)
        fields = self._mark.read_text().rpartition(")")[2].split()
        return Start(bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), int(fields[1]), ran)

    def load(self, shell=BASH):
        """The pid of a keeper that has the shell loaded, and is the next to be used."""
        return self.forked(shell=shell).keeper

    def forked(self, *arguments, **params):
        keepers = []
        for _ in range(_ATTEMPTS):
            start = self.start(*arguments, **params)
            if start.forked:
                return start
            keepers.append(start.keeper)
        pytest.fail(f"none of these keepers forked the shell: {keepers}")

    def never_forks(self, *arguments, **params):
        """What it does each time, however often it runs."""
        starts = [self.start(*arguments, **params) for _ in range(5)]
        assert not any(start.forked for start in starts)
        [ran] = {start.ran for start in starts}
        return ran

    def compare(self, *arguments, **params):
        """What it does, which must be the same both ways."""
        for _ in range(_ATTEMPTS):
            forked = self.forked(*arguments, **params)
            execed = self.start(*arguments, through=["/usr/bin/env"], **params)
            assert not execed.forked
            if forked.keeper == execed.keeper:
                assert forked.ran == execed.ran, _difference(forked.ran, execed.ran)
                return forked.ran
        pytest.fail("no keeper lasted for two commands")
