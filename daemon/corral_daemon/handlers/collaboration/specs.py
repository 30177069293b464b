"""What the model is told of the collaboration tools, and the arguments that they take."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from corral_daemon.base import limits
from corral_daemon.tools.spec import Json, object_schema, typed

NAMESPACE = "collaboration"
DESCRIPTION = "Hand work to other agents, which share your workspace and run alongside you."
WAIT_MS = 30_000
LONGEST_WAIT_MS = 3_600_000

Text = Annotated[str, Meta(min_length=1, max_length=limits.AGENT_MESSAGE_CHARACTERS)]
Word = Annotated[str, Meta(max_length=limits.ID_LENGTH)]


class Spawn(Struct):
    task_name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    message: Text
    fork_turns: Word | int | None = None
    model: Word | None = None
    reasoning_effort: Word | None = None


class Target(Struct):
    target: str


class Message(Target):
    message: Text


class Wait(Struct):
    timeout_ms: Annotated[float, Meta(ge=0)] = WAIT_MS


class List(Struct):
    path_prefix: str = ""


class Spec(NamedTuple):
    description: str
    parameters: Json
    arguments: type


_TARGET = typed("string", "The name of a child of yours, or a full path such as /root/review.")

SPECS = {
    "spawn_agent": Spec(
        "Starts an agent on a task, and returns at once. Its answer comes to you as a message.",
        object_schema(
            ["task_name", "message"],
            task_name=typed("string", "Its name: up to 64 letters, digits, `_` or `-`."),
            message=typed("string", "The task, with all that it needs to know."),
            fork_turns=typed("string", "Your turns that it sees: `none`, `all` or a number."),
            model=typed("string", "Leave this out unless the user asked for another model."),
            reasoning_effort=typed("string", "Leave this out unless the user asked for a level."),
        ),
        Spawn,
    ),
    "send_message": Spec(
        "Leaves a message for an agent. One that is idle reads it with its next task.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The text.")),
        Message,
    ),
    "followup_task": Spec(
        "Gives another task to an agent beneath you, and wakes it if it is idle.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The task.")),
        Message,
    ),
    "wait_agent": Spec(
        "Waits for messages and answers from other agents, and returns those that have come.",
        object_schema(
            [], timeout_ms=typed("number", f"Default: {WAIT_MS}. At most {LONGEST_WAIT_MS}.")
        ),
        Wait,
    ),
    "interrupt_agent": Spec(
        "Stops the turn of an agent beneath you. It can still be given a follow-up task.",
        object_schema(["target"], target=_TARGET),
        Target,
    ),
    "list_agents": Spec(
        "Lists the agents, each with its state and its latest task.",
        object_schema([], path_prefix=typed("string", "Only this agent and those beneath it.")),
        List,
    ),
}
