"""The Python SDK of Corral. `connect` blocks; `corral.aio` is the same for trio and asyncio."""

from .errors import CorralError
from .version import VERSION

# Every start of the `corral` command runs this file, so names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import aio
    from .blocking import Client, Process, Session, Step, connect
    from .results import (
        CallResult,
        Chunk,
        Denial,
        Event,
        ExecResult,
        Exit,
        Host,
        ProcessInfo,
        Resumed,
        Sandbox,
        SessionInfo,
        Status,
        ToolUsage,
    )

__version__ = VERSION
__all__ = [
    "CallResult",
    "Chunk",
    "Client",
    "CorralError",
    "Denial",
    "Event",
    "ExecResult",
    "Exit",
    "Host",
    "Process",
    "ProcessInfo",
    "Resumed",
    "Sandbox",
    "Session",
    "SessionInfo",
    "Status",
    "Step",
    "ToolUsage",
    "aio",
    "connect",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'corral' has no attribute {name!r}")
        from importlib import import_module

        if name == "aio":
            return import_module("corral.aio")
        from . import blocking, results

        value = globals()[name] = getattr(blocking if name in blocking.__all__ else results, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
