"""A running cell: the processes that hold one session's sandbox.

The builder makes the namespaces and forks views, and the reaper ends process trees. Each ends all
that is beneath it when its socket to the daemon closes, so killing the daemon leaves nothing.

If the cell itself is killed where there is no PID namespace, its commands pass to init, and nothing
says whose they were. So a cell bears a mark that every descendant inherits: a random value of
RLIMIT_LOCKS, which Linux keeps and has not enforced since 2.4.
"""

import contextlib
import errno
import os
import random
import resource
import select
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.local.home.watch import HomeWatch
from corral_daemon.local.sandbox.brokered import PrivateFolder
from corral_daemon.local.sandbox.channel import Channel, SetupError, done_or_raise, setup_deadline
from corral_daemon.local.sandbox.host import Host
from corral_native import cell, descriptors, landlock
from corral_native.cell import Do, Message, Step, Type

# Read before the daemon raises it.
_DESCRIPTOR_LIMIT = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 2**31 - 1)


class Cell:
    def __init__(self, poller: Poller, tmp_bytes: int) -> None:
        self.tmp_bytes = tmp_bytes
        self._poller = poller
        self._builder = Channel()
        self._reaper = Channel()
        self._pidfd: int | None = None
        self._mark: int | None = None
        self._asked = self._swept = 0
        self._changed = trio.lowlevel.ParkingLot()
        self.pid = 0
        self.alive = True
        self.on_end: Callable[[], None] | None = None
        self.private: PrivateFolder | None = None  # Where /tmp cannot be mounted over.

    @contextlib.asynccontextmanager
    async def opening(self, host: Host | None) -> AsyncIterator[None]:
        """The block runs while the cell makes its namespaces. With no host it confines nothing.

        The caller closes the cell, also if this fails.
        """
        if host and host.shares_tmp:
            self.private = PrivateFolder(host.scratch)
        with self._builder.far:
            self.pid = cell.start_program(self._builder.far)
        try:
            self._pidfd = descriptors.pidfd_open(self.pid)
            self._mark = _mark(self.pid)
            with setup_deadline() as progress:
                self._send_settings(host, progress)
                yield
                # With no word from the reaper, it is the builder that has the reason.
                done_or_raise(await self._reaper.receive() or await self._builder.receive())
        except BaseException:
            # No command has run, and a process that is stuck would not see its socket close.
            os.kill(self.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # It had not made its group yet.
                os.killpg(self.pid, signal.SIGKILL)
            if self._pidfd is None:
                os.waitpid(self.pid, 0)
                self.pid = 0
            raise
        self._poller.watch(self._reaper.fd, self._hear_reaper)
        self._poller.watch(self._pidfd, self._hear_exit)

    def _send_settings(self, host: Host | None, progress: int) -> None:
        if host and self.private:
            values, text = (False, _DESCRIPTOR_LIMIT, landlock.scopes(host.abi)), self.private.path
        else:
            values = (bool(host), _DESCRIPTOR_LIMIT, 0)
            text = f"size={self.tmp_bytes}" if host else ""
        with self._reaper.far:
            fds = [self._reaper.far.fileno(), progress]
            self._builder.send(Type.OPEN, values, cell.pack_strings([text]), fds)

    async def build_view(
        self, steps: Sequence[Step], fds: Sequence[int], home: HomeWatch | None = None
    ) -> Channel:
        view = Channel()
        try:
            with setup_deadline() as progress:
                self._builder.introduce(Type.VIEW, view)
                view.send(Type.BUILD, (), cell.pack_steps(steps), [progress, *fds])
                if home and any(step.do is Do.OUTLINE for step in steps):
                    home.outlines = (await view.expect_done()).fd
                await view.expect_done()
        except BaseException:
            view.close()
            raise
        return view

    async def _ask_builder(
        self, type: Type, values: tuple[int, ...] = (), strings: bytes = b""
    ) -> Message:
        """One caller at a time, and no `is_whole` meanwhile: it would take the answer."""
        answer = None
        # If this were cancelled, the next caller would get this one's answer.
        with trio.move_on_after(limits.SETUP_SECONDS, shield=True):
            if self._builder.send(type, values, strings):
                answer = await self._builder.receive()
        if answer is None:
            self._hang_up()
        return done_or_raise(answer)

    async def resize_tmp(self, size: int) -> None:
        if size != self.tmp_bytes and not self.private:
            try:
                await self._ask_builder(Type.RESIZE, strings=cell.pack_strings([f"size={size}"]))
            except SetupError as error:
                if error.errno != errno.EINVAL:
                    raise
                message = "limits.tmp is less than the session's /tmp and /dev/shm already hold"
                raise Refusal("invalid_profile", message) from None
        self.tmp_bytes = size

    async def borrow_socket(self, family: int, type: int, name_server: bytes) -> socket.socket:
        address = int.from_bytes(name_server, sys.byteorder, signed=True)
        fd = (await self._ask_builder(Type.SOCKET, (family, type, address))).fd
        if fd is None:
            raise SetupError("the daemon has no descriptors left")
        if self.private:
            self.private.claim_listener(fd)
        return socket.socket(family, type, 0, fd)

    def is_whole(self) -> bool:
        try:
            return self.alive and self._builder.receive_nowait() is not None
        except BlockingIOError:
            return True

    def terminate(self, keeper_pid: int, keeper_pidfd: int, number: int) -> None:
        """Send a signal to all beneath a keeper."""
        self._reaper.send(Type.TERMINATE, (keeper_pid, number), fds=[keeper_pidfd])

    async def sweep(self) -> None:
        """Return once the orphans of every dead keeper are gone."""
        self._asked = ticket = self._asked + 1
        if self._reaper.send(Type.SWEEP, (ticket,)):
            with trio.move_on_after(limits.SWEEP_SECONDS):
                while self.alive and self._swept < ticket:
                    await self._changed.park()
        if self._swept < ticket:
            await self.aclose()

    def _hear_reaper(self) -> None:
        try:
            message = self._reaper.receive_nowait()
        except BlockingIOError:
            return
        if message and message.type == Type.DONE:
            self._swept = message.values[0]
            self._changed.unpark_all()
        else:
            self._hang_up()

    def _hear_exit(self) -> None:
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self._hang_up()

    def _hang_up(self) -> None:
        """Builder and reaper each end everything beneath them when their socket closes."""
        if self.alive:
            self.alive = False
            self._poller.forget(self._reaper.fd)
            if self._pidfd is not None:
                self._poller.forget(self._pidfd)
            self._reaper.close()
            self._builder.close()
            self._changed.unpark_all()
            if self.on_end:
                self.on_end()

    async def aclose(self) -> None:
        """Return once every process of the cell is gone."""
        self._hang_up()
        with trio.CancelScope(shield=True):
            if self._pidfd is not None:
                pidfd, self._pidfd = self._pidfd, None
                await self._reap(pidfd)
            while self.pid:
                await self._changed.park()
            if self.private:
                await self.private.remove()

    async def _reap(self, pidfd: int) -> None:
        try:
            descriptors.pidfd_send_signal(pidfd, signal.SIGCONT)
            with trio.move_on_after(limits.SWEEP_SECONDS):
                await trio.lowlevel.wait_readable(pidfd)
            # Only a process stuck in the kernel outlasts that, and it dies when it wakes.
            if os.waitpid(self.pid, os.WNOHANG)[1] and self._mark:  # It was killed.
                await _end_marked(self._mark)
        finally:
            os.close(pidfd)
            self.pid = 0
            self._changed.unpark_all()


_RLIMIT_LOCKS = 10
# A limit can only be lowered, and a daemon that runs in another's cell bears a mark itself.
_HIGHEST = min(resource.getrlimit(_RLIMIT_LOCKS)[1] % 2**63, 2**62)
_random = random.SystemRandom()


def _mark(pid: int) -> int | None:
    """None where the limit is set so low that a stranger's might be the same."""
    if _HIGHEST < 2**48:
        return None
    value = _random.randrange(_HIGHEST // 2, _HIGHEST)
    resource.prlimit(pid, _RLIMIT_LOCKS, (value, value))
    return value


async def _end_marked(value: int) -> None:
    """Returns once no live process bears the mark."""
    with trio.move_on_after(limits.SWEEP_SECONDS), contextlib.suppress(OSError):
        while sum(_kill(int(name), value) for name in os.listdir("/proc") if name.isdigit()):
            await trio.sleep(0.005)


def _kill(pid: int, value: int) -> bool:
    try:
        # First, so that the signal cannot reach the pid's next owner.
        pidfd = descriptors.pidfd_open(pid)
    except OSError:
        return False
    try:
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        if resource.prlimit(pid, _RLIMIT_LOCKS)[1] != value or ended.poll(0):
            return False
        descriptors.pidfd_send_signal(pidfd, signal.SIGKILL)
        return True
    except (ProcessLookupError, PermissionError):
        return False
    finally:
        os.close(pidfd)
