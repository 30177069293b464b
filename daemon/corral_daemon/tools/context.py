"""What a step freezes, besides its tools."""

from dataclasses import dataclass

from corral_daemon.base.config import Config
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Settings
from corral_daemon.executor.interface import Environment
from corral_daemon.policy.approval import SessionPolicy
from corral_daemon.tools.hooks.config import HookTable
from corral_daemon.tools.spec import Json


@dataclass(frozen=True, eq=False)
class Context:
    settings: Settings
    config: Config
    hooks: HookTable
    policy: SessionPolicy
    # The session's own folder and variables, with no sandbox, for hooks and MCP servers.
    outside: Environment
    environments: dict[str, Environment]

    def environment(self, id: str | None = None) -> Environment:
        """The first is the default."""
        if not id and self.environments:
            return next(iter(self.environments.values()))
        if not id or id not in self.environments:
            known = ", ".join(self.environments) or "none"
            raise Refusal("invalid_params", f"no environment {id or ''!r}; this step has {known}")
        return self.environments[id]

    def why_off(self, feature: str, *, needs_environment: bool = False) -> str | None:
        if not getattr(self.settings.features, feature):
            return f"features.{feature} is off"
        if needs_environment and not self.environments:
            return "the step has no environment"
        return None

    def with_environment_id(self, schema: Json) -> Json:
        """The schema of a tool that works in an environment."""
        if len(self.environments) < 2:
            return schema
        ids = list(self.environments)
        choice = {
            "type": "string",
            "enum": ids,
            "description": f"Where to work. Default: {ids[0]}.",
        }
        return {**schema, "properties": {**schema["properties"], "environment_id": choice}}


def expand_home(path: str, environment: Environment) -> str:
    """Models begin a path with `~` in a tool's argument, as they do in a shell."""
    return environment.path_context.home + path[1:] if path.partition("/")[0] == "~" else path
