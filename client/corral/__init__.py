"""The Python SDK of Corral. `connect` blocks; `corral.aio` is the same for trio and asyncio."""

from .errors import CorralError, FileDenied
from .version import VERSION

# Every start of the `corral` command runs this file, so names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import aio
    from .blocking import Agent, Client, Files, Process, Session, Step, Workspace, connect
    from .functions import Content, Tool, ToolCall, tool
    from .results import (
        AgentInfo,
        AgentMessage,
        ApprovalRequest,
        CallResult,
        Change,
        Checkpoint,
        CheckpointDiff,
        Chunk,
        Decision,
        Denial,
        Elicitation,
        Event,
        ExecResult,
        Exit,
        FileInfo,
        Host,
        Limit,
        Option,
        PatchDiff,
        PatchResult,
        PathChange,
        PlanStep,
        PluginSuggestion,
        ProcessInfo,
        Question,
        Reply,
        Restored,
        Resumed,
        RunResult,
        Sandbox,
        Screen,
        SessionInfo,
        Status,
        ToolInfo,
        ToolUsage,
    )

__version__ = VERSION
__all__ = [
    "Agent",
    "AgentInfo",
    "AgentMessage",
    "ApprovalRequest",
    "CallResult",
    "Change",
    "Checkpoint",
    "CheckpointDiff",
    "Chunk",
    "Client",
    "Content",
    "CorralError",
    "Decision",
    "Denial",
    "Elicitation",
    "Event",
    "ExecResult",
    "Exit",
    "FileDenied",
    "FileInfo",
    "Files",
    "Host",
    "Limit",
    "Option",
    "PatchDiff",
    "PatchResult",
    "PathChange",
    "PlanStep",
    "PluginSuggestion",
    "Process",
    "ProcessInfo",
    "Question",
    "Reply",
    "Restored",
    "Resumed",
    "RunResult",
    "Sandbox",
    "Screen",
    "Session",
    "SessionInfo",
    "Status",
    "Step",
    "Tool",
    "ToolCall",
    "ToolInfo",
    "ToolUsage",
    "Workspace",
    "aio",
    "connect",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'corral' has no attribute {name!r}")
        from importlib import import_module

        if name == "aio":
            return import_module("corral.aio")
        from . import blocking, functions, results

        module = results
        if name in blocking.__all__:
            module = blocking
        elif name in functions.__all__:
            module = functions
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
