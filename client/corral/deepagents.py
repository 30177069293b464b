"""Corral as a sandbox backend of deepagents. Needs the `deepagents` extra."""

import weakref
from contextlib import ExitStack
from typing import Any, Self

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._core.workspace import Source
from ._shell import run_shell
from .blocking import connect
from .errors import CorralError

__all__ = ["CorralSandbox"]

_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class CorralSandbox(BaseSandbox):
    """A fresh `workspace`, as a copy of `source` if that is given. `settings` are a session's.

    `timeout` is in seconds, for each command that the model gives none.
    """

    def __init__(
        self, source: Source | None = None, *, timeout: float | None = 120, **settings: Any
    ) -> None:
        self._timeout = timeout
        with ExitStack() as stack:
            client = stack.enter_context(connect())
            self.workspace = stack.enter_context(client.workspace(source, **settings))
            self._close = weakref.finalize(self, stack.pop_all().close)

    @property
    def id(self) -> str:
        return self.workspace.session.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        text, exit_code, notes = run_shell(self.workspace.session, command, seconds or None)
        return ExecuteResponse("\n".join([text, *notes]), exit_code)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, data: bytes) -> FileUploadResponse:
        try:
            self.workspace.session.files.write(path, data)
        except (OSError, CorralError) as error:
            return FileUploadResponse(path, _described(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.workspace.session.files.read(path))
        except (OSError, CorralError) as error:
            return FileDownloadResponse(path, error=_described(error))

    def close(self) -> None:
        """Ends its processes, and removes its workspace."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _described(error: OSError | CorralError) -> str:
    if isinstance(error, CorralError):
        if error.code != "invalid_params":
            raise error
        return "invalid_path"
    return next((name for kind, name in _ERRORS.items() if isinstance(error, kind)), str(error))
