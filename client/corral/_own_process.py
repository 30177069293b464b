"""What the kernel knows about the client's own process."""

import os


def _status(field: bytes) -> bytes:
    with open("/proc/self/status", "rb", buffering=0) as file:
        return file.read().partition(b"\n" + field + b":")[2].split(None, 1)[0]


def umask() -> int:
    # os.umask reads only by writing, which other threads would see.
    return int(_status(b"Umask"), 8)


def is_confined() -> bool:
    return "CORRAL_SANDBOX" in os.environ or _status(b"NoNewPrivs") != b"0"


def initial_environment() -> dict[bytes, bytes]:
    """The variables as they were passed in: in the C locale, Python adds one of its own."""
    with open("/proc/self/environ", "rb", buffering=0) as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}
