"""The `via` program, and the greeting that shows what is at its other end.

Whatever goes wrong before the greeting is ssh's or docker's to say, on stderr and in its exit code.
So the end of its stderr is kept, and is quoted with the remedy that fits.
"""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

import msgpack
import trio

from corral.version import VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.remote import wire
from corral_daemon.remote.checks import readable
from corral_daemon.remote.forms import fingerprint

_BANNER_BYTES = 64 * limits.KIB
_QUOTED_BYTES = 2 * limits.KIB
_EXIT_SECONDS = 2
_NOT_FOUND = 127
_INSTALL = f"Install Corral {VERSION} there"


class Route(NamedTuple):
    """How to reach a far side."""

    via: tuple[str, ...]
    variables: Mapping[str, str]  # For the program itself.

    def __str__(self) -> str:
        return f"`{readable(shlex.join(self.via))}`"


class Carrier:
    def __init__(self, route: Route, poller: Poller) -> None:
        self.route = route
        self._poller = poller
        self._said = b""
        self._code: int | None = None  # Once `ending` has seen it exit.
        (stdin, writing), (reading, stdout), (self._stderr, stderr) = (os.pipe() for _ in range(3))
        self.channel = wire.Channel(reading, writing, poller)
        try:
            # With a session of its own it has no terminal, so ssh fails where it would prompt.
            self._process = subprocess.Popen(
                route.via,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd="/",
                env=route.variables,
                start_new_session=True,
            )
        except OSError as error:
            self.channel.close()
            os.close(self._stderr)
            problem = f"cannot run {route}: {error.strerror}"
            if isinstance(error, FileNotFoundError):
                problem += ". Install it, or give its absolute path: folders of PATH that "
                problem += "commands can write are not searched"
            raise Refusal("remote_failed", problem) from None
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)
        self._pidfd = os.pidfd_open(self._process.pid)
        os.set_blocking(self._stderr, False)
        poller.watch(self._stderr, self._hear_stderr)

    def _hear_stderr(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._stderr, 64 * limits.KIB)
            self._said = (self._said + data)[-_QUOTED_BYTES:]
            if not data:
                self._poller.forget(self._stderr)

    async def greet(self, silence_seconds: float) -> None:
        """Refuses unless this very build of Corral answers."""
        params = {"executor": fingerprint(), "silence": silence_seconds}
        self.channel.write(wire.pack((0, 0, "hello", [params])))
        seconds = max(2 * silence_seconds, limits.SETUP_SECONDS)
        try:
            with trio.fail_after(seconds):
                hello = await self._answer()
        except trio.TooSlowError:
            problem = f"gave no answer in {seconds:g} seconds{self._printed()}{self._quoted()}"
        except ValueError:
            problem = f"does not speak Corral's protocol{self._printed()}"
            problem += "\nIt must end by running `corral serve --stdio`, with no terminal"
        except EOFError:
            problem = await self._why_it_never_answered()
        else:
            theirs = readable(str(hello.get("version", "of an unknown version"))[:40])
            if theirs == VERSION and hello.get("executor") == fingerprint():
                return
            if theirs == VERSION:
                theirs = f"{VERSION} of another build"
            problem = f"reaches Corral {theirs}, and this is version {VERSION}. {_INSTALL}, "
            problem += "from the same release"
        raise Refusal("remote_failed", f"{self.route} {problem}")

    async def _answer(self) -> dict[str, object]:
        received = self.channel.received
        while True:
            await trio.lowlevel.wait_readable(self.channel.reading)
            self.channel.receive()
            start = received.find(wire.GREETING_ANSWER, 0, _BANNER_BYTES)
            if start >= 0:
                unpacker = msgpack.Unpacker(max_buffer_size=2 * _BANNER_BYTES)
                unpacker.feed(received[start : start + _BANNER_BYTES])
                for _, _, _, hello in unpacker:
                    del received[: start + unpacker.tell()]
                    return hello if isinstance(hello, dict) else {}
            if len(received) > 2 * _BANNER_BYTES:
                raise ValueError

    async def _why_it_never_answered(self) -> str:
        printed = self._printed()
        ending = await self.ending()
        problem = f"{ending}{printed}"
        if "--stdio" in ending and self._code == 2:  # As argparse exits.
            return f"{problem}\nThe Corral there is too old. {_INSTALL}"
        if self._code == _NOT_FOUND or "executable file not found" in problem:
            where = "or give the absolute path of its `corral` in `via`"
            return f"{problem}\nThe far side has no `corral` on its PATH. {_INSTALL}, {where}"
        return problem

    def _printed(self) -> str:
        text = self.channel.received[:300].decode(errors="replace").strip()
        return f", and printed: {readable(text)}" if text else ""

    def _quoted(self) -> str:
        self._hear_stderr()
        text = self._said.decode(errors="replace").replace("\r\n", "\n").strip()
        return f", and said: {readable(text)}" if text else ""

    async def ending(self) -> str:
        """What became of a program that has closed its stdout."""
        await self._exit(limits.GRACE_SECONDS)
        # It stays a zombie until `aclose`, so that the number of its group is not reused.
        found = os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if found is None:
            return f"closed its output{self._quoted()}"
        how = "exited with code" if found.si_code == os.CLD_EXITED else "was killed by signal"
        self._code = found.si_status
        return f"{how} {found.si_status}{self._quoted()}"

    async def _exit(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(self._pidfd)

    async def aclose(self, *, patient: bool = True) -> None:
        """The far side takes the end of its input as the order to end all that it runs."""
        self.channel.close()
        with trio.CancelScope(shield=True):
            await self._exit(_EXIT_SECONDS if patient else 0)
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, number)
                await self._exit(limits.GRACE_SECONDS)
        self._process.poll()
        self._poller.forget(self._stderr)
        os.close(self._stderr)
        os.close(self._pidfd)
