"""What both families of agent tools share."""

import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from corral_daemon.base import limits
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Exposure, Handler, Json, Key, Outcome, Skipped, Tool, typed

_DESCRIPTION = "Hand work to other agents, which share your workspace and run alongside you."
_WAIT_MS = 30_000
LONGEST_WAIT_MS = 3_600_000
TIMEOUT = typed("number", f"Default: {_WAIT_MS}. At most {LONGEST_WAIT_MS}.")
MODEL_CHOICES = {
    "model": typed("string", "Leave this out unless the user asked for another model."),
    "reasoning_effort": typed("string", "Leave this out unless the user asked for a level."),
}

Text = Annotated[str, Meta(min_length=1, max_length=limits.AGENT_MESSAGE_CHARACTERS)]
Word = Annotated[str, Meta(max_length=limits.ID_LENGTH)]
# Takes the parent and a call whose arguments are a `Spawn`, and returns the child once the client
# runs it.
Spawner = Callable[[Agent, Invocation], Awaitable[Agent]]


class Spawn(Struct):
    task_name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    message: Text
    fork_turns: Word | int | None = None
    model: Word | None = None
    reasoning_effort: Word | None = None


class Wait(Struct):
    timeout_ms: Annotated[float, Meta(ge=0)] = _WAIT_MS


class Spec(NamedTuple):
    description: str
    parameters: Json
    arguments: type


def family_tools(
    context: Context,
    agent: Agent,
    namespace: str,
    specs: dict[str, Spec],
    handlers: Sequence[Handler],
) -> Iterator[Tool | Skipped]:
    for (name, spec), handler in zip(specs.items(), handlers, strict=True):
        key = Key(namespace, name)
        off = context.why_off("collaboration")
        if not off and name == "spawn_agent" and agent.depth >= limits.AGENT_DEPTH:
            off = f"agents nest at most {limits.AGENT_DEPTH} deep"
        if off:
            yield Skipped(key, "core", "off", off)
            continue
        yield Tool(
            key=key,
            description=spec.description,
            parameters=spec.parameters,
            parse=parser(spec.arguments),
            run=handler,
            exposure=Exposure.DIRECT_MODEL_ONLY,
            namespace_description=_DESCRIPTION,
            parallel=name in ("wait_agent", "list_agents"),
            read_only=name == "list_agents",
        )


def reply(**fields: object) -> Outcome:
    return Outcome(json.dumps(fields, ensure_ascii=False))
