import os

from corral.deepagents import CorralSandbox

MODEL = """
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

class Model(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self

def use(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}])

def turns():
    path = f"{sandbox.workspace.path}/add.py"
    yield use("edit_file", file_path=path, old_string="-", new_string="+")
    yield use("execute", command="seq 100000")
    print("saved:", sandbox.execute("ls /tmp/large_tool_results").exit_code == 0)
    yield AIMessage("Done.")

model = Model(messages=turns())
"""


def test_an_agent(run_example):
    printed = run_example(2, MODEL)
    assert "-print(1 - 1)\n+print(1 + 1)\n" in printed and "saved: True" in printed


def test_the_file_operations(project):
    with CorralSandbox(project) as sandbox:
        folder, long = sandbox.workspace.path, "line\n" * 20_000
        assert sandbox.write(f"{folder}/a/new.txt", f"one\n{long}").error is None
        assert sandbox.edit(f"{folder}/a/new.txt", long, "two\n").occurrences == 1
        assert sandbox.read(f"{folder}/a/new.txt").file_data["content"].split() == ["one", "two"]
        assert len(sandbox.ls(folder).entries) == 2
        assert [match["line"] for match in sandbox.grep("two", folder).matches] == [2]
        assert len(sandbox.glob("**/*.txt", folder).matches) == 1
        assert sandbox.delete(f"{folder}/add.py").error is None
        assert [each.path for each in sandbox.workspace.diff().changes] == ["a/new.txt", "add.py"]

        paths = ["a/new.txt", "missing", "a", "nul\0"]
        assert [(each.content, each.error) for each in sandbox.download_files(paths)] == [
            (b"one\ntwo\n", None),
            *((None, error) for error in ("file_not_found", "is_directory", "invalid_path")),
        ]
        uploads = sandbox.upload_files([(f"{project}/new", b""), ("new", b"")])
        assert [each.error for each in uploads] == ["permission_denied", None]
    assert not os.path.exists(folder)


def test_commands(daemon, project):
    rules = daemon.config / "rules/frameworks.rules"
    rules.parent.mkdir(parents=True, exist_ok=True)
    rules.write_text('prefix_rule(["tsort"], decision="forbidden", justification="Not here.")')
    with CorralSandbox() as sandbox:
        ran = sandbox.execute("echo one >&2; echo two; exit 3")
        assert (ran.output, ran.exit_code) == ("one\ntwo\n", 3)
        assert "syntax error" in sandbox.execute("fi").output
        assert "Sandbox denied: write" in sandbox.execute(f"touch {project}/new").output
        assert "Not here" in sandbox.execute("tsort").output
        ran = sandbox.execute("echo begun; sleep 600", timeout=1)
        assert ran.exit_code == 124 and ran.output.startswith("begun") and "timed out" in ran.output
