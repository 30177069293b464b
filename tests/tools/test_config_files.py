"""hooks.json and config.toml as people save them."""

import json
import os

import pytest

from harness import RpcError

GROUPS = [{"hooks": [{"type": "command", "command": "echo né >&2; exit 2"}]}]


def hooks(event="PreToolUse", groups=GROUPS):
    return json.dumps({"hooks": {event: groups}}, indent=2, ensure_ascii=False)


def test_a_bom_crlf_and_other_agents_events_are_read(configured):
    text = hooks().replace('"hooks": {', '"hooks": {"Stop": [1], "PostToolUseFailure": [],')
    (configured.config / "hooks.json").write_text(text, "utf-8-sig", newline="\r\n")
    (configured.config / "config.toml").write_text("[mcp_servers]\n", "utf-8-sig", newline="\r\n")
    assert "hook: né." in configured.session().exec("true")["output"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("hooks.json", hooks()[:-1], "line"),
        ("hooks.json", hooks("pre_tool_use"), "spelled PreToolUse"),
        ("hooks.json", hooks("PreTolUse"), "spelled PreToolUse"),
        ("hooks.json", json.dumps({"PreToolUse": GROUPS}), "unknown field `PreToolUse`"),
        ("hooks.json", '{"hooks": {}, "hooks": {}}', "appears twice"),
        ("hooks.json", hooks(groups=[{**GROUPS[0], "matcher": "("}]), "the matcher '('"),
        *(
            ("hooks.json", hooks(groups=[{**GROUPS[0], "matcher": near}]), "spelled Bash")
            for near in ("Edit|bash", "Bash.", "\uff22ash")
        ),
        *(
            ("hooks.json", hooks(groups=[{**GROUPS[0], "matcher": matcher}]), said)
            for matcher, said in {
                "Bsah": "spelled Bash",
                "Edit|aply_patch": "spelled apply_patch",
                "all": "spelled *",
                "|": "names no tool",
                "Bash(echo:*)": "not its arguments",
                "Bash(rm)": "not its arguments",
                "Edit|Bash(git push)": "not its arguments",
                "Edit(*.py)": "not its arguments",
                "Bash\u200b": "zero width space",
                "B\u0430sh": "cyrillic",
                "Bash;Edit": "semicolon",
                "view_ .*": "(space)",
                "/Bash/": "solidus",
            }.items()
        ),
        ("hooks.json", hooks("BeforeTool"), "spelled PreToolUse"),
        ("hooks.json", hooks("beforeShellExecution"), "spelled PreToolUse"),
        ("hooks.json", hooks("PreToolUse\u200b"), r"'PreToolUse\u200b' never fires"),
        ("hooks.json", hooks(groups=GROUPS[0]["hooks"]), "the group's `hooks` list"),
        ("hooks.json", hooks(groups=[{**GROUPS[0], "macher": "a"}]), "Did you mean `matcher`?"),
        ("hooks.json", hooks().replace('"type"', '"args": [], "type"'), "`args`"),
        (
            "hooks.json",
            hooks().replace("{", "{ // mine", 1),
            "line 1, column 3: JSON allows no com",
        ),
        ("hooks.json", hooks().replace('2"', '2",'), "trailing comma"),
        ("hooks.json", hooks().replace(": ", ":\xa0", 1), "no-break space"),
        ("hooks.json", hooks().replace('"', "\u201c", 1), "quotation mark"),
        ("config.toml", "\n[network]\nhosts\xa0= {}", "Line 3 holds the character U+00A0"),
        ("config.toml", "[mcpServers.a]", "Did you mean `mcp_servers`?"),
        ("config.toml", "[extensions.a]\ndisabled = true", "write `enabled = false`"),
        *(
            (name, hooks(), "hooks.json")
            for name in (
                "hook.json",
                "Hooks.json",
                "hooks.jsonc",
                "hooks.json.txt",
                "settings.json",
            )
        ),
        ("config.yaml", "", "Corral reads config.toml"),
        ("default.rules", "", "move it into the folder"),
        ("requirements.toml", "", "/etc/corral"),
        ("hooks.json", hooks().replace("echo né >&2; exit 2", " "), "command is empty"),
        ("hooks.json", hooks().encode("utf-16"), "save it as UTF-8"),
        ("config.toml", "[mcp_server.a]", "unknown field `mcp_server`"),
        ("config.toml", "\n[mcp_servers", "end of document"),
        ("config.toml", "a = " + "9" * 5000, "digits"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_refuses_the_session(configured, name, content, said):
    (configured.config / name).write_bytes(content.encode() if type(content) is str else content)
    with pytest.raises(RpcError, match=f"invalid_config: .*/{name}") as caught:
        configured.session()
    assert said in caught.value.message


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("missing")])
def test_what_is_no_file_does_not_count_as_no_hooks(configured, make):
    make(configured.config / "hooks.json")
    with pytest.raises(RpcError, match="invalid_config"):
        configured.session()
