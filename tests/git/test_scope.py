"""Which git folders the grant, and a list of readable paths, extend to."""

import pytest

from git.helpers import CURRENT_GIT, clean, commit

LISTED = ["/usr", "/etc", "~/.gitconfig", str(CURRENT_GIT.parent)]
COMMIT = "git commit -q --allow-empty -m intruder"
POINTERS = {
    "file": "echo gitdir: $OTHER >.git",
    "link": "ln -s $OTHER .git",
    "worktree": "echo gitdir: $OTHER/worktrees/linked >.git",
    "link to a worktree's file": "ln -s ../linked/.git .git",
    "commondir": "mkdir .git; echo $OTHER >.git/commondir; cp $OTHER/HEAD .git",
    "forged link back": "mkdir -p worktrees/w; echo gitdir: worktrees/w >.git; cd worktrees/w;"
    "echo $OTHER >commondir; echo $OLDPWD/.git >gitdir; cp $OTHER/HEAD .",
}


@pytest.mark.parametrize("pointer", POINTERS)
def test_a_pointer_that_a_command_wrote_extends_nothing(pointer, open_session, host, root):
    host(f"git init -q ../other; cd ../other; {commit('a')}; git worktree add -q ../linked")
    first = open_session()
    script = f"OTHER={root}/other/.git; {POINTERS[pointer]}"
    assert "Set aside" in first.run(script)["notices"][0]
    host(f"rm -rf .git worktrees; {script}")  # As if it had not been.
    for session in (first, open_session()):
        ran = session.run(COMMIT)
        assert ran["exit_code"] and {"git": "commit"} not in [d["grant"] for d in ran["denials"]]
    listed = open_session(profile={"git": "commit", "files": {"read": LISTED}})
    assert "Permission denied" in listed.run(f"cat {root}/other/.git/config")["output"]
    assert "intruder" not in host("git log --all", root / "other")
    open_session(profile="danger-full-access").output(COMMIT)
    assert "intruder" in host("git log --all", root / "other")


def test_a_real_worktree_under_an_allow_list(repository, open_session, host, root):
    host("git worktree add -q ../linked")
    reader = open_session(root / "linked", {"files": {"read": LISTED}})
    assert clean(reader, "git log --format=%s") == "start"
    assert reader.run(f"cat {repository}/file")["exit_code"]
    writer = open_session(root / "linked", {"git": "commit", "files": {"read": LISTED}})
    clean(writer, commit("a"))
    assert host("git log -1 --format=%s linked") == "a"


def test_a_subfolder_under_an_allow_list_gets_no_history(repository, open_session):
    (repository / "part").mkdir()
    session = open_session(repository / "part", {"git": "commit", "files": {"read": LISTED}})
    assert session.run("git show HEAD:file")["exit_code"]
    assert clean(open_session(repository / "part"), "git show HEAD:file") == "one"


def test_a_repository_of_the_home_folder_is_not_covered(open_session, host, root):
    host("git init -q; mkdir project", root / "home")
    assert open_session(root / "home/project").run(COMMIT)["exit_code"]
    open_session(root / "home/project", "danger-full-access").output(COMMIT)


@pytest.mark.parametrize(
    ("files", "works"),
    [
        ({"read_only": [".git/hooks", ".git/config"]}, True),
        ({"write": [".git"]}, True),
        ({"read_only": [".git"]}, False),
        ({"read_only": [".git/refs/heads"]}, False),
        ({"deny": [".git/description"]}, False),
    ],
)
def test_the_profiles_own_rules_win(files, works, repository, open_session, host):
    session = open_session(profile={"git": "commit", "files": files})
    assert (session.run(COMMIT)["exit_code"] == 0) == works
    assert ("intruder" in host("git log")) == works
    assert ("Unnamed" in session.run("cat .git/description")["output"]) != ("deny" in files)
