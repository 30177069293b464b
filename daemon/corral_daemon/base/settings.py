"""A session's settings, as the client gives them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.text import OsText


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A map that people write, in which an unknown key is a mistake."""


class EnvironmentSettings(Table, frozen=True):
    """What is left out is the session's."""

    id: Annotated[str, Meta(min_length=1, max_length=limits.ID_LENGTH)]
    cwd: OsText | None = None
    profile: str | dict[str, Any] | None = None
    env: dict[OsText, OsText] | None = None
    via: Annotated[tuple[OsText, ...], Meta(min_length=1, max_length=256)] | None = None


class Features(Table, frozen=True):
    shell: bool = True
    apply_patch: bool = True
    view_image: bool = True
    update_plan: bool = True
    mcp_resources: bool = True
    image_generation: bool = True  # If an extension has the tool.
    # These need a client that answers requests.
    mcp_elicitation: bool = False
    request_user_input: bool = False
    collaboration: bool = False


class Provider(Table, frozen=True):
    """What the model and its API can do."""

    model: str = ""
    freeform: bool = True
    namespaces: bool = True
    tool_search: bool = True
    web_search: bool = False
    images: bool = True
    file_tools: bool | None = None  # Read, Write and Edit. By default the format decides.
    image_details: tuple[str, ...] = ("auto", "low", "high")


class Plugin(Table, frozen=True):
    """One that the client could install."""

    id: Annotated[str, Meta(min_length=1, max_length=limits.ID_LENGTH)]
    name: Annotated[str, Meta(max_length=limits.ID_LENGTH)] = ""
    description: str = ""


class ScriptLimits(Table, frozen=True):
    """What one script may use in code mode."""

    cpu_seconds: Annotated[float, Meta(ge=0.01, le=600)] = 30
    memory_mib: Annotated[int, Meta(ge=16, le=2048)] = 256


class Switches(Table, frozen=True):
    """Which questions a granular policy asks. It refuses the others."""

    sandbox_approval: bool = False
    rules: bool = False
    mcp_elicitations: bool = False
    # Accepted, as Codex's policies have them.
    request_permissions: bool = False
    skill_approval: bool = False


class Granular(Table, frozen=True):
    granular: Switches


Approval = Literal["never", "on-request", "on-failure", "untrusted"] | Granular


class Settings(Table, frozen=True):
    cwd: OsText
    env: dict[OsText, OsText] | None = None
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    profile: str | dict[str, Any] = "workspace"
    approval: Approval = "never"
    linger: Annotated[float, Meta(ge=0, le=limits.LINGER_SECONDS)] = 0
    environments: Annotated[list[EnvironmentSettings], Meta(max_length=limits.VIEWS)] | None = None
    one_shot: bool = False
    trace: bool = False
    restricted: bool = False
    purpose: Annotated[str, Meta(max_length=limits.LABEL_LENGTH)] | None = None  # For the log.
    features: Features = Features()
    provider: Provider = Provider()
    web_search: Literal["live", "cached", "disabled"] = "cached"
    # Each is checked by itself, so that a bad one does not cost the others.
    dynamic_tools: Annotated[list[Any], Meta(max_length=limits.TOOLS)] = []
    allowed_tools: list[str] | None = None
    strict_collisions: bool = False
    agent_tools: Literal["collaboration", "multi_agent_v1"] = "collaboration"
    code_mode: Literal["off", "on", "only"] = "off"
    script_limits: ScriptLimits = ScriptLimits()

    @property
    def dynamic_names(self) -> set[str]:
        names = (tool.get("name") for tool in self.dynamic_tools if isinstance(tool, dict))
        return {name for name in names if isinstance(name, str)}
