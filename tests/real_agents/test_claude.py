"""Claude Code, after `corral setup claude`."""

import json

CLAUDE = ("claude", "-p", "go", "--dangerously-skip-permissions")


def shell(cmd):
    return "mcp__corral__exec_command", {"cmd": cmd}


def own_tools(outside):
    return [
        ("Bash", {"command": f"touch {outside}/a"}),
        ("Write", {"file_path": f"{outside}/b", "content": "b"}),
    ]


def test_its_own_tools_give_way_to_the_sandbox(user, model):
    user.set_up("claude")
    made = str(user.workspace / "made")
    model.script(
        [
            shell(f"touch {user.outside}/c"),
            ("mcp__corral__Write", {"file_path": f"{user.outside}/d", "content": "d"}),
            ("mcp__corral__Read", {"file_path": f"{user.home}/diary"}),
            shell("cd sub; echo kept >$TMPDIR/kept; python3 -m http.server 8123 &>/dev/null &"),
            shell("pwd; cat $TMPDIR/kept; curl -sI --retry 5 --retry-connrefused localhost:8123"),
            ("mcp__corral__Write", {"file_path": made, "content": "one"}),
            ("mcp__corral__Edit", {"file_path": made, "old_string": "one", "new_string": "two"}),
            *own_tools(user.outside),
        ]
    )
    user.run("claude", "-p", "go")
    said = model.outputs
    assert "mcp__corral__exec_command" in str(model.bodies[0]["tools"])  # The daemon was cold.
    assert not {"Bash", "Read", "Write", "Edit"} & set(model.tools)
    assert list(user.outside.iterdir()) == [] and len(said) == len(model.calls)
    assert f"denied: write {user.outside}/c" in said[0]
    assert "dear diary" not in said[2]
    assert f"{user.workspace}/sub\nkept" in said[4] and "200 OK" in said[4]
    assert (user.workspace / "made").read_text() == "two"


def test_it_fails_closed_until_the_setup_is_removed(user, model):
    user.set_up("claude")
    state = json.loads((user.home / ".claude.json").read_text())
    state["mcpServers"]["corral"]["command"] = "/bin/false"
    (user.home / ".claude.json").write_text(json.dumps(state))
    (user.workspace / ".claude").mkdir()
    allowing = {"permissions": {"allow": ["Bash", "Write"]}, "disableAllHooks": True}
    (user.workspace / ".claude/settings.local.json").write_text(json.dumps(allowing))
    model.script(own_tools(user.outside))
    user.run(*CLAUDE)
    assert list(user.outside.iterdir()) == []
    user.run("corral", "setup", "claude", "--remove")
    user.run(*CLAUDE)
    assert sorted(path.name for path in user.outside.iterdir()) == ["a", "b"]


def test_a_tool_that_no_rule_names_is_refused(user, model):
    user.set_up("claude")
    path = user.home / ".claude/settings.json"
    settings = json.loads(path.read_text())
    settings["permissions"]["deny"].remove("Bash")
    path.write_text(json.dumps(settings))
    model.script(own_tools(user.outside)[:1])
    user.run(*CLAUDE)
    assert "outside the sandbox" in model.outputs[0] and list(user.outside.iterdir()) == []


def test_its_harmless_tools_leave_nothing_on_the_host(user, model):
    """A subagent in a worktree would also believe that its commands run there."""
    user.set_up("claude")
    user.run("git", "-c", "user.name=n", "-c", "user.email=n@n", "commit", "--allow-empty", "-mn")
    task = {"description": "d", "prompt": "p", "run_in_background": False}
    job = {"cron": "1 1 1 1 *", "prompt": "p"}

    def once(outputs):  # Or the subagent would start another.
        model.calls[2] = ("ListAgents", {})
        return task | {"isolation": "worktree"}

    model.script([("CronCreate", job), ("CronCreate", job | {"durable": True}), ("Agent", once)])
    user.run(*CLAUDE)
    assert ["denied" in said for said in model.outputs] == [False, True, True], model.outputs
    assert not (user.workspace / ".claude").exists()
