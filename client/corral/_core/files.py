"""An environment's files, as its commands see them."""

import errno
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import partial
from typing import IO, Any

from .._wire import os_text
from ..errors import CorralError, FileDenied
from ..results import Denial, FileInfo
from .connection import Connection, Params, cancel_request, log, new_call_id

OsText = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Data = str | bytes | bytearray | memoryview
Source = Data | IO[bytes] | Iterable[Data] | AsyncIterable[Data]

WRITE_SIZE = 16 << 20


class Files:
    """Paths are absolute, or relative to the workspace. Failures raise the usual `OSError`s."""

    def __init__(self, connection: Connection, session: str, environment_id: str | None) -> None:
        self._connection = connection
        self._session = session
        self._environment_id = environment_id

    def of(self, environment_id: str) -> "Files":
        """Those of another of the session's environments."""
        return Files(self._connection, self._session, environment_id)

    async def read(self, path: OsText, *, offset: int = 0, max_bytes: int | None = None) -> bytes:
        """The whole file, or up to `max_bytes` of it from `offset` on."""
        return b"".join([chunk async for chunk in self._chunks(path, offset, max_bytes, None)])

    async def read_text(self, path: OsText, encoding: str = "utf-8", errors: str = "strict") -> str:
        """Line endings stay as they are."""
        return (await self.read(path)).decode(encoding, errors)

    def stream(
        self, path: OsText, *, offset: int = 0, chunk_size: int = 1 << 20
    ) -> AsyncIterator[bytes]:
        """The file in chunks, each of which is fetched when it is asked for."""
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
        return self._chunks(path, offset, None, chunk_size)

    async def write(
        self, path: OsText, data: Source, *, append: bool = False, mode: int | None = None
    ) -> None:
        """Makes missing folders. `data` is bytes, text, an open file, or an iterable of chunks."""
        size, is_first = 0, True
        async for piece, is_last in _pieces(data):
            # The mode may forbid the owner to write, and so comes last.
            until_then = None if mode is None else mode | 0o200
            fields = {"data": piece, "append": append or not is_first}
            await self._call("file.write", path, fields | {"mode": mode if is_last else until_then})
            size, is_first = size + len(piece), False
        if size > WRITE_SIZE:
            # Had the file gone between two pieces, the rest would have begun a new one.
            found = (await self.stat(path)).size
            if found < size or (found > size and not append):
                raise OSError(errno.ESTALE, "It was changed while being written", os.fspath(path))

    async def stat(self, path: OsText, *, follow: bool = True) -> FileInfo:
        """Without `follow`, a symbolic link is described, and not its target."""
        return FileInfo.from_wire(await self._call("file.stat", path, {"follow": follow}))

    async def exists(self, path: OsText) -> bool:
        try:
            await self.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def list(self, path: OsText = ".") -> list[FileInfo]:
        """A folder's entries, sorted by name. Links are not followed."""
        listed = await self._call("file.list", path, {})
        return [FileInfo.from_wire(entry) for entry in listed["entries"]]

    async def mkdir(self, path: OsText, *, exist_ok: bool = True) -> None:
        """Makes the folders above it too."""
        await self._call("file.mkdir", path, {"exist_ok": exist_ok})

    async def remove(self, path: OsText, *, recursive: bool = False) -> None:
        """A file, a link or an empty folder. With `recursive`, also a folder that has entries."""
        await self._call("file.remove", path, {"recursive": recursive})

    async def move(self, path: OsText, to: OsText, *, overwrite: bool = True) -> None:
        """`to` is the new name itself, and not a folder to move it into."""
        try:
            await self._call("file.move", path, {"to": os_text(to), "overwrite": overwrite})
        except OSError as error:
            error.filename2 = os.fsdecode(to)  # The fault may lie with either.
            raise

    async def _chunks(
        self, path: OsText, offset: int, max_bytes: int | None, chunk_size: int | None
    ) -> AsyncIterator[bytes]:
        inode = None
        while True:
            size = chunk_size or max_bytes
            fields: Params = {"offset": offset}
            if size is not None:
                fields["max_bytes"] = size
            piece = await self._call("file.read", path, fields)
            if inode not in (None, piece["inode"]):
                raise OSError(errno.ESTALE, "It was replaced while being read", os.fspath(path))
            if inode is not None and not piece["data"]:  # The last piece promised more.
                raise OSError(errno.ESTALE, "It was cut short while being read", os.fspath(path))
            inode, data = piece["inode"], piece["data"]
            if data:
                yield data
            offset += len(data)
            if max_bytes is not None:
                max_bytes -= len(data)
            if piece["eof"] or max_bytes == 0:
                return

    async def _call(self, method: str, path: OsText, fields: Params) -> Any:
        call_id = new_call_id()
        fields |= {"session": self._session, "path": os_text(path), "call_id": call_id}
        if self._environment_id is not None:
            fields["environment_id"] = self._environment_id
        stop = [cancel_request(self._session, call_id)]
        try:
            answer = await self._connection.call(method, fields, stop=stop)
        except CorralError as error:
            if "errno" not in error.details:
                raise
            raise _os_error(error) from None
        for notice in answer.get("notices", ()):
            log().warning("corral: %s", notice)
        return answer


def _os_error(error: CorralError) -> OSError:
    number, path = error.details["errno"], os.fsdecode(error.details["path"])
    if "denials" not in error.details:
        return OSError(number, error.message, path)  # Python chooses the subclass.
    denied = FileDenied(number, error.message, path)
    denied.denials = [Denial.from_wire(denial) for denial in error.details["denials"]]
    return denied


async def _pieces(source: Source) -> AsyncIterator[tuple[bytes, bool]]:
    """Each with whether it is the last. Small chunks are joined, as each write is a checkpoint."""
    held = bytearray()
    async for chunk in _chunks_of(source):
        view = memoryview(chunk.encode() if isinstance(chunk, str) else chunk).cast("B")
        while len(held) + len(view) > WRITE_SIZE:
            room = WRITE_SIZE - len(held)
            held += view[:room]
            view = view[room:]
            yield bytes(held), False
            held.clear()
        held += view
    yield bytes(held), True


async def _chunks_of(source: Source) -> AsyncIterator[Data]:
    if isinstance(source, Data):
        yield source
    elif isinstance(source, AsyncIterable):
        async for chunk in source:
            yield chunk
    elif hasattr(source, "read"):  # Iterating would give lines, and one may be the whole file.
        read = partial(source.read, WRITE_SIZE)
        while chunk := read():
            yield chunk
    else:
        for chunk in source:
            yield chunk
