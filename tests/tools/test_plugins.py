"""Plugins that a step offers."""

import json

import corral

PLUGINS = [{"id": "sky", "description": "Forecasts."}]


def test_a_suggested_plugin_is_in_the_next_step(daemon, workspace):
    @corral.tool
    def forecast():
        return "rain"

    def install(suggestion):
        if suggestion.reason == "please":
            session.update(tools=[forecast])
        return suggestion.reason == "please"

    def suggest(id, reason):
        arguments = {"tool_id": id, "suggest_reason": reason}
        return session.call("request_plugin_install", arguments, step=step.id)

    with corral.connect(daemon.socket, start=False) as client:
        session = client.session(workspace, on_plugin=install)
        step = session.step(plugins=PLUGINS)
        listed = session.call("list_available_plugins_to_install", {}, step=step.id).output
        assert json.loads(listed)["tools"] == [{**PLUGINS[0], "name": "sky"}]
        assert suggest("other", "please").status == "failed"
        assert not json.loads(suggest("sky", "why not").output)["completed"]
        assert json.loads(suggest("sky", "please").output)["completed"]
        names = [tool["name"] for tool in session.step().tools]
        assert "forecast" in names and "request_plugin_install" not in names


def test_one_that_is_added_to_the_config_is_too(configured, kit):
    def install(request):
        (configured.config / "config.toml").write_text("[mcp_servers.sky]\ncommand = 'true'\n")
        return {"installed": True}

    session = configured.session()
    session.client.handlers["plugin.install"] = install
    step = session.call("step.open", plugins=PLUGINS)["step"]
    session.tool("request_plugin_install", {"tool_id": "sky", "suggest_reason": "r"}, step=step)
    assert "list_mcp_resources" in kit.names(session)
    session.client.close()
