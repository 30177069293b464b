"""Why a tool is, or is not, in a step."""

from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Json, Key, Kind, Skipped, Tool


def _standing(tool: Tool, step: Step) -> tuple[str, str]:
    if tool.kind is Kind.HOSTED:
        return "hosted", "it is in the menu, and the provider runs it"
    if tool.surfaces.menu:
        return "listed", "it is in the menu"
    if tool.surfaces.search:
        return "deferred", "it is not in the menu, and tool_search finds it"
    if tool.key in step.withdrawn:
        return "code_mode_only", "code_mode is `only`, so the model calls it from a script"
    if tool.surfaces.script:
        return "code_mode_only", "only a script in code mode can call it"
    return "hidden", "it is registered, and nothing can see or call it"


def _entry(key: Key, origin: str | None, state: str, reason: str, tool: Tool | None = None) -> Json:
    return {
        "name": key.name,
        "namespace": key.namespace,
        "origin": origin,
        "state": state,
        "reason": reason,
        "exposure": tool.exposure if tool else None,
        "description": tool.description if tool else None,
    }


def _is_silent(skipped: Skipped) -> bool:
    return skipped.key.name == "*" or skipped.state == "unavailable"


def explain(step: Step, name: str | None = None) -> list[Json]:
    """Every tool that a source offered, or those with this name."""

    def wanted(key: Key) -> bool:
        return name in (None, key.name, str(key), key.flat, key.namespace)

    found = [
        _entry(t.key, t.origin, *_standing(t, step), t) for t in step.registry if wanted(t.key)
    ]
    found += [_entry(*skipped) for skipped in step.registry.skipped if wanted(skipped.key)]
    if name and not found:
        # It may be a tool of a server or an extension that has not said what it offers.
        silent = [_entry(*skipped) for skipped in step.registry.skipped if _is_silent(skipped)]
        return [_entry(Key(None, name), None, "unknown", "it was never registered"), *silent]
    return found
