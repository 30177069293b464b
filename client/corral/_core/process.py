"""A live process: raw bytes in and out."""

import time
from typing import Any

from ..errors import CorralError
from ..results import Chunk, Exit, Reply, Screen, Stream
from .connection import Connection, given, kill_request
from .resource import Resource

WRITE_SIZE = 1 << 20
LONG_POLL = 60.0


class Process(Resource):
    """A command and all its descendants. Leaving its `with` block kills them."""

    def __init__(self, connection: Connection, session: str, id: int) -> None:
        self._connection = connection
        self._session = session
        self._offsets = {"stdout": 0, "stderr": 0}
        self.id = id

    async def write(self, data: bytes | str, *, timeout: float | None = None) -> int:
        """Returns how many bytes the process took: all, unless it exits or the time runs out."""
        view = memoryview(data.encode() if isinstance(data, str) else data)
        deadline = None if timeout is None else time.monotonic() + timeout
        accepted = 0
        while accepted < len(view):
            piece = view[accepted : accepted + WRITE_SIZE]
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            try:
                answer = await self._call("process.write", data=piece, timeout=left)
            except CorralError as error:
                if accepted and error.code == "stdin_closed":
                    break
                raise
            taken = answer["accepted_bytes"]
            accepted += taken
            if taken < len(piece):
                break
        return accepted

    async def close_stdin(self) -> None:
        """Does nothing if the process has exited, or its input is closed already."""
        await self._call("process.write", close_stdin=True)

    async def read(
        self,
        stream: Stream = "stdout",
        *,
        timeout: float | None = None,
        offset: int | None = None,
        max_bytes: int | None = None,
    ) -> Chunk:
        """Waits for output or the exit. Reads on from the last read, unless given an `offset`."""
        while True:
            fields = await self._call(
                "process.read",
                stream=stream,
                offset=self._offsets.get(stream) if offset is None else offset,
                max_bytes=max_bytes,
                wait=LONG_POLL if timeout is None else timeout,
            )
            chunk = Chunk.from_wire(fields)
            self._offsets[stream] = chunk.next_offset
            if timeout is not None or chunk.data or chunk.eof or chunk.exit_code is not None:
                return chunk

    async def expect(
        self,
        pattern: str | None = None,
        *,
        send: bytes | str | None = None,
        quiet: float | None = None,
        screen: bool = False,
        timeout: float | None = 10.0,
        stream: Stream = "stdout",
    ) -> Reply:
        """Sends input, then waits for a regular expression or for `quiet` seconds of no output.

        Returns the cleaned text that follows the last read or, with `screen`, the screen.
        """
        fields = await self._call(
            "process.expect",
            data=send,
            pattern=pattern,
            quiet=quiet,
            screen=screen,
            timeout=timeout,
            stream=stream,
            offset=self._offsets.get(stream),
        )
        reply = Reply.from_wire(fields)
        self._offsets[stream] = reply.next_offset
        return reply

    async def screen(self) -> Screen:
        """What its terminal shows now."""
        return Screen.from_wire(await self._call("process.screen"))

    async def wait(self, timeout: float | None = None) -> Exit:
        """Waits for the exit. If the time runs out, `exit_code` is None and the command runs on."""
        return Exit.from_wire(await self._call("process.wait", timeout=timeout))

    async def resize(self, rows: int, cols: int) -> None:
        await self._call("process.resize", rows=rows, cols=cols)

    async def signal(self, signal: int) -> None:
        """Signals the command's process group."""
        await self._call("process.signal", signal=int(signal))

    async def kill(self) -> int:
        """Ends the whole tree, and returns the exit code once it is gone."""
        exit_code: int = (await self._call("process.kill"))["exit_code"]
        return exit_code

    async def close(self) -> None:
        """Kills what is left of the tree, if anything."""
        await self._connection.clean_up(
            *kill_request(self._session, self.id), unless="unknown_process"
        )

    async def _call(self, method: str, **fields: object) -> Any:
        return await self._connection.call(
            method, given(session=self._session, process_id=self.id, **fields)
        )
