"""`corral setup`, and the profiles for whole agents. tests/real_agents runs the agents."""

import json
import tomllib
from pathlib import Path

import pytest


@pytest.fixture
def home(root):
    (root / "agent").mkdir()
    return root / "agent"


@pytest.fixture
def corral(daemon, home, workspace):
    moved = dict.fromkeys(("CODEX_HOME", "CLAUDE_CONFIG_DIR"), str(home))
    env = daemon.env | moved | {"CORRAL_SOCKET": str(daemon.socket)}

    def run(*argv, status=0, **variables):
        ran = daemon.cli(*argv, env=env | variables, cwd=workspace)
        assert ran.returncode == status, ran.stderr
        return ran.stdout + ran.stderr

    return run


def test_codex_is_set_up_and_gets_its_file_back(corral, home, workspace):
    path = home / "environments.toml"
    path.symlink_to(home / "dotfile")
    before = '\ufeff# Mine\r\ndefault = "box"\r\n\r\n[[environments]]\r\nid = "box"\r\n'.encode()
    path.write_bytes(before)
    assert '+default = "corral"' in corral("setup", "codex", "--print")
    assert path.read_bytes() == before
    assert "box stays" in corral("setup", "codex", "--profile", "read-only")
    corral("setup", "codex", "--write", ".")
    text = path.read_text("utf-8-sig")
    made = tomllib.loads(text)
    assert "# Mine" in text and (made["default"], made["include_local"]) == ("corral", False)
    assert [each["id"] for each in made["environments"]] == ["box", "corral"]
    assert made["environments"][1]["args"][-3:] == ["exec-server", "--write", str(workspace)]
    config = home / "config.toml"
    assert tomllib.loads(config.read_text()) == {"features": {"daemon_auto_start": False}}
    config.write_text(f'model = "later"\n{config.read_text()}')
    corral("setup", "codex", "--remove")
    assert config.read_text() == 'model = "later"\n'
    assert path.read_bytes() == before and path.is_symlink()


def test_removal_keeps_what_the_user_had_and_has_added(corral, home):
    settings, state = home / "settings.json", home / ".claude.json"
    mine = {"permissions": {"deny": ["WebFetch", "Read(./.env)"]}}
    settings.write_text(json.dumps(mine))
    state.write_text('{"primaryApiKey": "not to be shown"}')
    said = corral("setup", "claude")
    assert "not to be shown" not in said and "do not apply to Corral's tools: Read(./.env)" in said
    made = json.loads(settings.read_text())
    assert {"Bash", "Read", "Write", "Edit"} < set(made["permissions"]["deny"])
    assert json.loads(state.read_text())["mcpServers"]["corral"]["alwaysLoad"]
    settings.write_text(json.dumps(made | {"model": "later"}))
    corral("setup", "claude", "--remove")
    assert json.loads(settings.read_text()) == mine | {"model": "later"}
    assert state.read_text() == '{"primaryApiKey": "not to be shown"}'
    assert "was not set up" in corral("setup", "claude", "--remove")


def test_it_names_what_will_no_longer_work_or_is_in_its_way(corral, home):
    groups = [{"matcher": each, "hooks": []} for each in ("Edit|Write", "*", ".*", "WebSearch")]
    (home / "settings.json").write_text(json.dumps({"hooks": {"PostToolUse": groups}}))
    projects = {"/a": {"mcpServers": {"corral": {}}}, "/b": {"disabledMcpServers": ["corral"]}}
    (home / ".claude.json").write_text(json.dumps({"projects": projects | {"/c": {}}}))
    said = corral("setup", "claude", "--print")
    assert "your hooks for Edit|Write do not see" in said and "/c has" not in said
    assert "/a has its own MCP server" in said and "/b has no shell" in said
    (home / "config.toml").write_text(
        '[mcp_servers]\noff = {command = "a", enabled = false}\n'
        'vital = {command = "a", required = true}\n'
    )
    said = corral("setup", "codex", "--print")
    assert "server off" not in said and "server vital on the host, and so will not start" in said


def test_a_last_line_needs_no_newline(corral, home):
    (home / "environments.toml").write_text('[[environments]]\nid = "box" # Mine')
    assert "+[[environments]]\n" in corral("setup", "codex", "--print")


def test_a_read_only_file_leaves_no_half_of_a_setup(corral, home):
    (home / "config.toml").symlink_to("/proc/sys/corral.toml")  # Not even root can write there.
    assert "which is read-only" in corral("setup", "codex", status=1)
    assert [path.name for path in home.iterdir()] == ["config.toml"]


def test_nothing_changes_if_a_file_is_broken_or_the_check_fails(corral, home):
    (home / ".claude.json").write_text("{")
    assert ".claude.json" in corral("setup", "claude", status=1)
    assert "no profile is named" in corral("setup", "codex", "--profile", "nonesuch", status=1)
    assert [path.name for path in home.iterdir()] == [".claude.json"]


def test_a_whole_agent_has_its_own_settings_and_no_key(corral, home):
    key, other = "fake-" + "0123456789" * 3, "fake-" + "9876543210" * 3
    mine = json.dumps({"model": "mine", "env": {"GITHUB_TOKEN": other}})
    (home / "settings.json").write_text(mine)
    run = ("run", "--profile", "claude", "--", "sh", "-c")
    script = f"cd $CLAUDE_CONFIG_DIR; cat settings.json; env; pwd >history; >{home}/settings.json"
    said = corral(*run, script, status=2, ANTHROPIC_API_KEY=key)
    assert '"mine"' in said and "ANTHROPIC_API_KEY=" in said
    assert key not in said and other not in said
    assert (home / "settings.json").read_text() == mine
    own = Path(corral(*run, "cat $CLAUDE_CONFIG_DIR/history", ANTHROPIC_API_KEY=key).strip())

    # A link that it leaves does not lead the next copy astray.
    (own / "settings.json").unlink()
    (own / "settings.json").symlink_to(home / "target")
    (home / "settings.json").write_text('{/* A note */ "model": "edited//", // Another\n}')
    assert "edited//" in corral(*run, "cat $CLAUDE_CONFIG_DIR/settings.json")
    assert not (home / "target").exists()
    shown = corral("policy", "show", "--profile", "claude", ANTHROPIC_BASE_URL="https://gate.test")
    assert "gate.test:443" in shown and "api.anthropic.com" not in shown


def test_settings_that_lie_in_the_workspace_stay_as_they_are(corral, home, workspace):
    (home / "hooks").mkdir()
    (workspace / "moved").mkdir()
    for name, link in {"mine.json": "settings.json", "guard": "hooks/guard"}.items():
        (workspace / name).write_text("{}")
        (home / link).symlink_to(workspace / name)
    (home / "this-project").symlink_to(workspace)
    script = "for f in mine.json guard moved/hooks.json free; do echo >>$f && echo wrote $f; done"

    def written(profile, **variables):
        said = corral("run", "--profile", profile, "--", "sh", "-c", script, **variables)
        return {line[6:] for line in said.splitlines() if line.startswith("wrote ")}

    assert written("claude") == {"moved/hooks.json", "free"}
    assert written("codex", CODEX_HOME=str(workspace / "moved")) == {"mine.json", "guard", "free"}


def test_the_copy_keeps_its_rules_and_follows_a_jsonc_file(corral, home):
    secret = "0a1b2c3d" * 4
    (home / "opencode").mkdir()
    for model in ("first", "second"):
        mine = {
            "model": model,
            "deny": ["Bash(curl --token=*)"],
            "hook": {"command": f"curl -H 'Authorization: Bearer {secret}' x"},
            "args": ["--api-key", secret, "last"],
        }
        (home / "opencode/opencode.jsonc").write_text(json.dumps(mine))
        script = "cat $XDG_CONFIG_HOME/opencode/opencode.json"
        run = ("run", "--profile", "opencode", "--", "sh", "-c", script)
        said = corral(*run, XDG_CONFIG_HOME=str(home))
        copy, _ = json.JSONDecoder().raw_decode(said)
        assert secret not in said
        assert json.loads(json.dumps(copy).replace(copy["args"][1], secret)) == mine


def test_codex_reaches_a_provider_that_names_no_key(corral, home):
    chosen = 'model_provider = "p"\n[model_providers.p]\nbase_url = "https://gate.test/v1"\n'
    for more, has_key in {"": False, "requires_openai_auth = true": True}.items():
        (home / "config.toml").write_text(chosen + more)
        shown = corral("policy", "show", "--profile", "codex")
        assert "gate.test:443" in shown and "api.openai.com" not in shown
        assert ("OPENAI_API_KEY to gate.test" in shown) == has_key
