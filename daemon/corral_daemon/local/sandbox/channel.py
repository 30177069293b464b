"""The daemon's end of a socket to one process of a cell."""

import errno
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_native import cell, descriptors
from corral_native.cell import Message, Type


class SetupError(Refusal):
    """The sandbox could not be made. Never a failure of the command, which has not run."""

    def __init__(self, cause: str, error: int = 0) -> None:
        super().__init__("launch_failed", f"the sandbox could not be set up: {cause}")
        self.cause = cause
        self.errno = error


class Channel:
    def __init__(self, *carriers: Type) -> None:
        """`carriers` are the types of the messages that may bring a descriptor."""
        self._carriers = carriers or (Type.DONE,)
        self.socket, self.far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.fd = self.socket.fileno()
        self.closed = False

    def send(
        self,
        type: Type,
        values: tuple[int, ...] = (),
        strings: bytes = b"",
        fds: Sequence[int] = (),
    ) -> bool:
        """False if the peer has gone, or has long stopped reading."""
        if self.closed:
            return False
        try:
            cell.send(self.socket, type, values, strings, fds)
        except (BrokenPipeError, ConnectionResetError, BlockingIOError):
            return False
        return True

    def introduce(self, type: Type, other: "Channel", values: tuple[int, ...] = ()) -> None:
        """Hand over the far end of `other`. If that fails, `other` reads as closed."""
        with other.far:
            self.send(type, values, fds=[other.far.fileno()])

    def receive_nowait(self) -> Message | None:
        """None if the peer has gone. Raises BlockingIOError if it has said nothing."""
        return None if self.closed else cell.receive(self.socket, *self._carriers)

    async def receive(self) -> Message | None:
        while not self.closed:
            try:
                await trio.lowlevel.wait_readable(self.fd)
                return self.receive_nowait()
            except (BlockingIOError, trio.ClosedResourceError):
                continue
        return None

    async def expect_done(self) -> Message:
        return done_or_raise(await self.receive())

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            trio.lowlevel.notify_closing(self.fd)
            self.socket.close()
            self.far.close()


def done_or_raise(message: Message | None) -> Message:
    if message is None:
        raise SetupError("a process of the cell ended, or could not be forked")
    if message.type != Type.DONE:
        step, error = message.text.decode(errors="replace"), message.values[0]
        raise SetupError(f"could not {step}: {os.strerror(error)}", error)
    return message


@contextmanager
def setup_deadline() -> Iterator[int]:
    """Yields a file where the cell notes each step, so that the error can name a stuck one."""
    progress = descriptors.memfd_create("corral-progress")
    try:
        with trio.move_on_after(limits.SETUP_SECONDS) as scope:
            yield progress
        if scope.cancelled_caught:
            step = os.pread(progress, 8192, 0).partition(b"\0")[0].decode(errors="replace")
            cause = f"stuck for {limits.SETUP_SECONDS:g} s trying to {step or 'start'}"
            raise SetupError(cause, errno.ETIMEDOUT)
    finally:
        os.close(progress)
