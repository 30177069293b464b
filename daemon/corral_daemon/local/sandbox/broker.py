"""The daemon's side of a broker: what it says that it denied, and its questions about git."""

import contextlib
import errno
import functools
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller
from corral_daemon.local.sandbox.channel import Channel
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.workspace.git import symptoms
from corral_daemon.local.workspace.git.config import Refused
from corral_daemon.local.workspace.git.guard import Guard
from corral_daemon.policy.denial import Denial
from corral_native import cell
from corral_native.cell import Denied, GitAnswer, GitQuestion, Message, Type

log = logging.getLogger(__name__)

_OPERATIONS = set(Denied)
_BATCH = 64
_MAX_GIT_DENIALS = 16


class Report(NamedTuple):
    operation: Denied
    target: str  # Of a system call: its arguments in hex, if it was refused for them.
    call: int  # The system call's number.


@dataclass(slots=True)
class Record:
    """What one command has been denied."""

    reports: dict[tuple[int, str, int], Report] = field(default_factory=dict)
    git_denials: list[Denial] = field(default_factory=list)

    def add_git_denial(self, denial: Denial | None) -> None:
        if denial and len(self.git_denials) < _MAX_GIT_DENIALS and denial not in self.git_denials:
            self.git_denials.append(denial)


class BrokerChannel:
    def __init__(
        self,
        poller: Poller,
        paths: ResolvedPaths,
        on_handover: Callable[[Message], None] | None,
        *,
        tracing: bool,
    ) -> None:
        self.channel = Channel(Type.GIT, Type.HANDOVER)
        self._on_handover = on_handover
        self.stale = False  # The broker has gone, or wants a new view to take over.
        self.on_broker_lost: Callable[[], None] | None = None
        self._poller = poller
        self._paths = paths
        self._guard = Guard(paths)
        self._most = limits.TRACED_DENIALS if tracing else limits.OBSERVED_DENIALS
        self._by_keeper: dict[int, Record] = {}
        poller.watch(self.channel.fd, self.read)

    def begin(self, keeper_pid: int) -> Record:
        self._by_keeper[keeper_pid] = record = Record()
        return record

    def end(self, keeper_pid: int) -> None:
        self._by_keeper.pop(keeper_pid, None)

    def read(self, most: int = _BATCH) -> None:
        for _ in range(most):
            try:
                message = self.channel.receive_nowait()
            except BlockingIOError:
                return
            if message is None:
                self._lose_broker()
                return
            if message.type == Type.DENIED:
                self._note_denial(message)
            elif message.type == Type.GIT:
                self._ask_guard(message)
            elif message.type == Type.HANDOVER and self._on_handover:
                self._on_handover(message)
            elif message.type == Type.ALTERED:
                self.stale = True
            else:
                self._lose_broker()
                return

    def _lose_broker(self) -> None:
        self.stale = True
        if not self.channel.closed:
            self.close()
            if self.on_broker_lost:
                self.on_broker_lost()

    def _note_denial(self, message: Message) -> None:
        operation, keeper_pid, call, by_git = message.values[:4]
        record = self._by_keeper.get(keeper_pid)
        if record is None or operation not in _OPERATIONS:
            return
        target = os.fsdecode(message.text)
        if by_git and operation == Denied.REPLACE and target in self._paths.git_folders:
            return  # Git tries to remove each folder that it has removed a file from.
        if len(record.reports) >= self._most:  # The cause of a failure is among the latest.
            del record.reports[next(iter(record.reports))]
        key = (operation, target, call if operation == Denied.SYSCALL else 0)
        record.reports[key] = Report(Denied(operation), target, call)
        if by_git and operation in (Denied.WRITE, Denied.REPLACE):
            record.add_git_denial(symptoms.denial_to_git(target, self._paths))

    def _ask_guard(self, message: Message) -> None:
        """In a thread, as an index or an LFS object may be large. The broker waits meanwhile."""
        record = self._by_keeper.get(message.values[1]) or Record()
        try:
            # The channel may be closed before the answer is ready.
            work = functools.partial(self._answer, message, record, self.channel.socket.dup())
            trio.lowlevel.start_thread_soon(work, lambda _: None)
        except (OSError, RuntimeError):
            if message.fd is not None:
                os.close(message.fd)
            self.channel.send(Type.DONE, (-errno.ENOMEM,))

    def _answer(self, message: Message, record: Record, broker: socket.socket) -> None:
        path = os.fsdecode(message.text)
        try:
            answer: int = self._decide(message.values[0], path, message.fd)
        except Refused as refusal:
            record.add_git_denial(Denial("git", path, str(refusal), None))
            answer = -errno.EPERM
        except OSError as error:
            answer = -(error.errno or errno.EACCES)
        except Exception:  # What a command wrote must not pass in silence.
            log.exception("cannot check %r", path)
            answer = -errno.EIO
        with broker, contextlib.suppress(OSError):
            cell.send(broker, Type.DONE, (answer,))

    def _decide(self, question: int, path: str, fd: int | None) -> GitAnswer:
        if question == GitQuestion.MAY_REMOVE:
            self._guard.remove(path)
            return GitAnswer.ACCEPTED
        if fd is None:
            raise OSError(errno.EMFILE, "the daemon has no descriptors left")
        with open(fd, "r+b") as file:
            file.seek(0)
            if question == GitQuestion.MAY_WRITE:
                changed = self._guard.write(path, file)
            else:
                changed = self._guard.read(path, file)
        return GitAnswer.ACCEPTED if changed else GitAnswer.UNCHANGED

    def close(self) -> None:
        if not self.channel.closed:
            self._poller.forget(self.channel.fd)
            self.channel.close()
