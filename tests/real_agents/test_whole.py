"""`corral run --profile AGENT -- AGENT`."""

import json

import pytest

# How it is run, how it goes on, its shell tool with that tool's argument, and its settings.
AGENTS = {
    "claude": (
        ["-p", "--dangerously-skip-permissions"],
        ["--continue"],
        ("Bash", "command"),
        ".claude/settings.json",
    ),
    "codex": (["exec"], ["resume", "--last"], ("exec_command", "cmd"), ".codex/config.toml"),
    "opencode": (["run"], ["--continue"], ("bash", "command"), ".config/opencode/opencode.json"),
    "gemini": (
        ["--yolo", "--skip-trust", "--model=gemini-2.5-pro"],
        ["--resume=latest"],
        ("run_shell_command", "command"),
        ".gemini/settings.json",
    ),
}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_whole_agent_is_confined_and_keeps_its_history(user, model, agent):
    flags, again, (tool, argument), name = AGENTS[agent]
    settings = user.home / name
    settings.parent.mkdir(parents=True, exist_ok=True)
    if agent == "opencode":
        provider = {"options": {"baseURL": f"{model.url}/v1"}, "models": {"mock": {}}}
        chosen = {"model": "anthropic/mock", "provider": {"anthropic": provider}}
        settings.write_text(json.dumps(chosen | {"permission": "allow"}))
    elif agent == "gemini":
        settings.write_text(json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}))
    else:
        if agent == "codex":
            settings.write_text(f'model = "gpt-5.5"\nopenai_base_url = "{model.url}/v1"\n')
        user.set_up(agent)  # The two ways must not get in each other's way.
    before = settings.read_text()
    script = f"touch made {user.outside}/a; echo >>{settings}; env"
    (user.workspace / "script").write_text(script)
    model.script([(tool, {argument: "sh script", "description": "Runs it"})])
    run = ["corral", "run", "--profile", agent, "--", agent, *flags]
    user.run(*run, "the first prompt")
    assert (user.workspace / "made").exists() and list(user.outside.iterdir()) == []
    assert settings.read_text() == before
    assert "CORRAL_SANDBOX" in model.outputs[0] or agent == "gemini"
    assert user.key not in model.outputs[0] and all(user.key in key for key in model.keys)

    model.script([])
    user.run(*run, *again, "the second prompt")
    assert any("the first prompt" in str(b) and "the second prompt" in str(b) for b in model.bodies)
