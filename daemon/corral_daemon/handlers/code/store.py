"""What a session's scripts keep for each other. It is in the daemon, so it outlives any host."""

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal


class Store:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}  # JSON, which only a host ever parses.
        self._size = 0

    def get(self, key: str) -> str | None:
        return self._values[key].decode() if key in self._values else None

    def put(self, key: str, json: str | None) -> None:
        """None removes the key. If this fails, nothing has changed."""
        old, new = self._values.get(key), None if json is None else json.encode()
        size = self._size + _cost(key, new) - _cost(key, old)
        keys = len(self._values) + (new is not None) - (old is not None)
        if size > limits.SCRIPT_STORE_BYTES or keys > limits.SCRIPT_STORE_KEYS:
            room = f"{limits.SCRIPT_STORE_BYTES >> 20} MiB in {limits.SCRIPT_STORE_KEYS} keys"
            raise Refusal("limit", f"the store holds {room}; store(key, undefined) frees one")
        self._size = size
        if new is None:
            self._values.pop(key, None)
        else:
            self._values[key] = new


def _cost(key: str, value: bytes | None) -> int:
    return 0 if value is None else len(key.encode()) + len(value)
