"""Lets the model suggest one of the plugins that a step's client could install."""

import json
from collections.abc import Awaitable, Callable, Iterator

import msgspec

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.settings import Plugin
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Exposure, Key, Outcome, Tool, object_schema, typed

_LIST = "list_available_plugins_to_install"
_DESCRIPTION_LENGTH = 240


class _Nothing(msgspec.Struct):
    pass


class _Suggestion(msgspec.Struct):
    tool_id: str
    suggest_reason: str


class PluginTools:
    def __init__(
        self, plugins: list[Plugin], peer: Peer, reload: Callable[[], Awaitable[None]]
    ) -> None:
        """`reload` makes the session read its config again."""
        self._plugins = {plugin.id: plugin for plugin in plugins}
        if len(self._plugins) < len(plugins):
            raise Refusal("invalid_params", "two plugins have the same id")
        self._peer = peer
        self._reload = reload

    def tools(self, context: Context) -> Iterator[Tool]:
        yield Tool(
            key=Key(None, _LIST),
            description="Lists the plugins that the user could install, which add tools. Use it "
            "when the user wants something that none of your tools can do.",
            parameters=object_schema([]),
            parse=parser(_Nothing),
            run=self._list,
            exposure=Exposure.DIRECT_MODEL_ONLY,
            parallel=True,
            read_only=True,
        )
        yield Tool(
            key=Key(None, "request_plugin_install"),
            description=f"Asks the user to install a plugin from {_LIST}. If they do, you have "
            "its tools from your next response on.",
            parameters=object_schema(
                ["tool_id", "suggest_reason"],
                tool_id=typed("string", "The plugin's id."),
                suggest_reason=typed("string", "Why it would help, in one sentence for the user."),
            ),
            parse=parser(_Suggestion),
            run=self._suggest,
            exposure=Exposure.DIRECT_MODEL_ONLY,
        )

    async def _list(self, invocation: Invocation) -> Outcome:
        listed = [
            {
                "id": id,
                "name": each.name or id,
                "description": each.description[:_DESCRIPTION_LENGTH],
            }
            for id, each in self._plugins.items()
        ]
        return Outcome(json.dumps({"tools": listed}, ensure_ascii=False))

    async def _suggest(self, invocation: Invocation) -> Outcome:
        asked: _Suggestion = invocation.arguments
        plugin = self._plugins.get(asked.tool_id)
        if plugin is None:
            raise Refusal("invalid_params", f"{asked.tool_id!r:.100} is not an id from {_LIST}")
        fields = {**msgspec.to_builtins(plugin), "reason": asked.suggest_reason}
        async with invocation.standing_aside():
            answer = await self._peer.request(invocation.call_id, "plugin.install", fields)
        installed = answer.get("installed") if isinstance(answer, dict) else None
        if not isinstance(installed, bool):
            raise Refusal("invalid_params", "the client's `installed` is not true or false")
        if installed:
            await self._reload()
        result = {"tool_id": plugin.id, "completed": installed, "user_confirmed": installed}
        return Outcome(json.dumps(result, ensure_ascii=False))
