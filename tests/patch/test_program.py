"""apply_patch as a command among others."""

import shlex

import pytest

from executor.tools import FAR_SIDE
from harness import NO_USER_NAMESPACES
from patch.helpers import add, contents, delete, fill, heredoc, move, patch, update


@pytest.fixture(params=[(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"])
def session(request, shared_daemons, workspace):
    session = shared_daemons(request.param).session(cwd=str(workspace))
    yield session
    session.client.close()


def test_anywhere_in_a_script(session, workspace):
    step = patch(update("f", "+$n"))
    fill(workspace, {"old": "a\n", "gone": "", "edit.sh": heredoc(add("by-script", "s")) + "\n"})
    (workspace / "old").chmod(0o755)
    script = f"""mkdir d && cd d && echo first > f
for n in 1 2; do (apply_patch <<END
{step}END
) | tail -1; done
cat f; cd ..
printf %s {shlex.quote(patch(move("old", "e/new", "-a", "+é"), delete("gone")))} | applypatch
apply_patch {shlex.quote(patch(update("none", "+x")))} 2>/dev/null; echo $?
apply_patch 2>/dev/null; echo $?"""
    ran = session.run(script)
    done = "Success. Updated the following files:\nM e/new\nD gone\n"
    assert ran["output"] == f"M f\nM f\nfirst\n1\n2\n{done}1\n2\n"
    assert {"kind": "add", "path": "e/new"} in ran["changes"]
    assert (workspace / "e/new").stat().st_mode & 0o777 == 0o755
    session.output("sh edit.sh && rm edit.sh")
    assert contents(workspace) == {
        "d/f": b"first\n1\n2\n",
        "e/new": "é\n".encode(),
        "by-script": b"s\n",
    }


def test_after_path_is_reset(session, workspace):
    inner = shlex.quote(f"PATH=/usr/bin:/bin; {heredoc(add('b'))}")
    session.output(f"export PATH=/usr/bin:/bin\n{heredoc(add('a'))}\nbash -c {inner}")
    lost = session.exec(f"env -i sh -c {shlex.quote(heredoc(add('c')))}; true")
    assert "its patch was not applied" in lost["output"]
    assert sorted(contents(workspace)) == ["a", "b"]


def test_it_is_confined_and_whole(session, workspace, root):
    fill(workspace, {"a": "a\n", "b": "b\n"})
    lines = update("a", "-a", "+c"), delete("b"), add("d/e"), add(root / "outside")
    ran = session.run(f"true; {heredoc(*lines)}")
    assert ran["exit_code"] == 1 and ran["output"].endswith("No file was changed.\n")
    assert [denial["target"] for denial in ran["denials"]] == [str(root / "outside")]
    assert contents(workspace) == {"a": b"a\n", "b": b"b\n"} and not (root / "outside").exists()
    assert session.run('echo >> "$(type -P apply_patch)"')["exit_code"]
    session.call("session.update", profile="danger-full-access")
    session.output(f"true; {heredoc(*lines)}")
    assert (root / "outside").exists()


def test_patches_at_once_lose_nothing(session, workspace):
    fill(workspace, {"f": ""})
    session.output(f'for n in 1 2 3; do apply_patch "{patch(update("f", "+$n"))}" & done; wait')
    assert sorted((workspace / "f").read_text().split()) == ["1", "2", "3"]


def test_a_command_that_hides_it_is_told_how(open_session, workspace):
    fill(workspace, {"tool": "#!/bin/sh\n" + heredoc(add("made")) + "\n"})
    (workspace / "tool").chmod(0o755)
    session = open_session(env={"PATH": f"{workspace}:/usr/bin:/bin"})
    assert "end it with `# apply_patch`" in session.exec("tool")["output"]
    assert session.output("tool # apply_patch").endswith("A made\n")


def test_on_another_host(open_session):
    session = open_session(environments=[{"id": "far", "via": FAR_SIDE}])
    assert session.output(heredoc(add("a", "x")) + "\ncat a").endswith("A a\nx\n")
    session.tool("Edit", {"file_path": "a", "old_string": "x", "new_string": "y"})
    assert session.tool("Read", {"file_path": "a"})["output"] == "     1\ty"
