"""Programs of Corral's own, put on the PATH of a command that may call them.

They lie in the session's output folder, which each of its views can read and none can write.
"""

import contextlib
import os
import shlex
from collections.abc import Mapping

_DEFAULT_PATH = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Programs:
    def __init__(self, output_folder: str) -> None:
        self._folder = f"{output_folder}/bin"
        self._installed: set[str] = set()

    def offer(self, programs: Mapping[str, str], variables: bytes, script: str) -> bytes:
        """The packed variables, with these programs last on PATH.

        A script may set PATH anew, as `bash -l` does. So bash also gets a function for each
        program that `script` names.
        """
        # On a full disk the command still runs, and its shell says what it does not find.
        with contextlib.suppress(OSError):
            for name in sorted(programs.keys() - self._installed):
                self._install(name, programs[name])
        entries = variables.split(b"\0")[:-1]
        path = next((entry for entry in entries if entry.startswith(b"PATH=")), _DEFAULT_PATH)
        others = [entry for entry in entries if entry != path]
        for name in programs:
            if name in script:
                body = f'PATH=$PATH:{shlex.quote(self._folder)} command {name} "$@"'
                others.append(os.fsencode(f"BASH_FUNC_{name}%%=() {{ {body}; }}"))
        return b"\0".join([*others, path + b":" + os.fsencode(self._folder), b""])

    def _install(self, name: str, text: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with open(f"{self._folder}/{name}", "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fchmod(file.fileno(), 0o700)  # Only once it is whole.
        self._installed.add(name)
