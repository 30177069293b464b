"""Nothing waits for a person, and what a script chooses still holds."""

import subprocess

import pytest

WAITS = "sleep 600 #"
SETTINGS = ("core.editor", "sequence.editor", "core.pager", "pager.log")
VARIABLES = ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "PAGER", "GIT_PAGER")


@pytest.fixture(params=["variables", "config"])
def session(request, open_session, daemon, workspace):
    """Of a user whose own editor and pager would wait for ever."""
    script = "git init -q; git config user.name t; git config user.email t@example.invalid; "
    script += "git commit -q --allow-empty -m first; "
    if request.param == "config":
        script += "".join(f"git config {name} '{WAITS}'; " for name in SETTINGS)
    subprocess.run(["sh", "-ec", script], cwd=workspace, env=daemon.env, check=True)
    return open_session(env=daemon.env | dict.fromkeys(VARIABLES, WAITS), profile={"git": "commit"})


def test_git_waits_for_nobody(session):
    for cmd in ("git log", "git show", "git commit --amend --allow-empty", "git rebase -i --root"):
        assert session.output(cmd, tty=True)


def test_a_script_chooses_its_editor_and_pager(session):
    amend = "commit -q --amend --allow-empty"
    for chosen, cmd in {
        "a b": f"EDITOR='echo \"a b\" >' git {amend}",
        "c": f"git -c core.editor='echo c >' {amend}",
        "d": f"GIT_EDITOR='echo d >' git {amend}",
    }.items():
        assert session.output(f"{cmd}; git log -1 --format=%s") == f"{chosen}\n"
    for cmd in ("git -c sequence.editor='head -n1'", "EDITOR='head -n1' git"):
        assert session.output(f"{cmd} rebase -qi --root").startswith("pick ")
    assert "paged" in session.output("PAGER='sed s/^/paged/' git log", tty=True)


def test_a_script_and_the_user_choose_the_locale(open_session, daemon):
    env = {
        name: value for name, value in daemon.env.items() if not name.startswith(("LC_", "LANG"))
    }
    script = "for set in A=1 LANG=C LC_CTYPE=C; do env $set locale charmap; done"
    assert open_session(env=env).output(script).split() == ["UTF-8", *["ANSI_X3.4-1968"] * 2]
    german = open_session(env=env | {"LANG": "de_DE.UTF-8", "LC_COLLATE": "C"})
    assert german.output("echo $LANG $LC_COLLATE $LANGUAGE") == "de_DE.UTF-8 C en\n"


def test_an_editor_that_waits_for_nobody_stays(open_session, daemon, workspace):
    chosen = {"GIT_SEQUENCE_EDITOR": "sed -i 2d", "EDITOR": "./fill", "VISUAL": f"{workspace}/fill"}
    session = open_session(env=daemon.env | chosen | {"GIT_EDITOR": "catedit"})
    seen = session.output(f"printenv {' '.join(chosen)} GIT_EDITOR; true")
    assert seen.splitlines() == list(chosen.values())


def test_a_temporary_folder_stays_if_it_is_writable(open_session, daemon, workspace):
    for chosen, stays in ((workspace, True), (daemon.home, False)):
        made = open_session(env=daemon.env | {"TMPDIR": str(chosen)}).output("mktemp")
        assert made.startswith(f"{chosen}/") == stays


def test_a_passed_editor_stays(open_session, daemon):
    env = daemon.env | {"EDITOR": "mine", "VISUAL": "other"}
    session = open_session(env=env, profile={"env": {"pass": ["EDITOR"]}})
    assert session.output("echo $EDITOR $VISUAL") == "mine\n"
