"""A token in a repository's config does not reach commands, and git goes on without it."""

import base64
import hashlib

import pytest

from corral_daemon.local.workspace.git import config
from git.helpers import clean
from sandbox.tools import fails, put

TOKEN = hashlib.sha1(b"a fake token").hexdigest()
BASIC = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
WITH_SECRETS = (
    f"git remote add origin https://oauth2:{TOKEN}@git.example.com/a.git; "
    f"git config http.https://git.example.com/.extraheader 'AUTHORIZATION: basic {BASIC}'; "
    f"git config branch.old.remote https://oauth2:{TOKEN}@git.example.com/a.git; "
    f"git config remote.https://{TOKEN}@git.example.com/a.git.prune true"
)


def leaks(session, folder="."):
    output = session.output(f"cd {folder}; git config -l; cat $(git rev-parse --git-path config)")
    assert "git.example.com/a.git" in output
    return TOKEN in output or BASIC in output


def test_at_any_depth_and_in_a_linked_worktree(repository, host, open_session, root):
    session = open_session()
    clean(session, "git status")
    host(f"git worktree add -q {root}/linked; git init -q a/b; {WITH_SECRETS}")
    host(f"cd a/b; {WITH_SECRETS}")
    host("git config extensions.worktreeConfig true")
    host(f"git config --worktree http.extraHeader 'Authorization: Basic {BASIC}'", root / "linked")
    for each in (session, open_session(profile="workspace"), open_session(profile="read-only")):
        assert not leaks(each) and not leaks(each, "a/b")
    host(f"git submodule add -q $PWD libs/s; cd libs/s; git remote remove origin; {WITH_SECRETS}")
    linked = open_session(root / "linked")
    assert not leaks(linked) and not leaks(linked, repository / ".git/modules/libs/s")
    assert leaks(open_session(profile="danger-full-access"))


def test_commits_go_on_and_one_grant_lifts_the_copy(repository, host, open_session):
    host(WITH_SECRETS)
    session = open_session()
    clean(session, "git switch -qc b; touch new; git add new; git commit -qm new")
    grant = {"files": {"read": [str(repository / ".git/config")]}}
    no_login = "echo 'fatal: could not read Username' >&2; exit 128"
    for script in ("git config pull.ff only", no_login):
        assert [denial["grant"] for denial in session.run(script)["denials"]] == [grant], script
    session.call("session.grant", grant=grant)
    clean(session, "git config pull.ff only")
    assert leaks(session) and TOKEN in host("git remote -v")
    assert session.run("git config core.fsmonitor planted")["exit_code"]


def test_a_repository_that_a_command_made_reads_as_it_is(session):
    session.output(f"git init -q own; cd own; {WITH_SECRETS.partition(';')[0]}")
    assert leaks(session, "own")
    clean(session, "rm -rf own")


def test_the_files_that_a_config_names(repository, host, open_session, root):
    header = f"[http]\nextraHeader = Authorization: Basic {BASIC}\n"
    put(root / "home/job/login", f"{header}[user]\nname = Job\n")
    put(repository / ".git/login", header)
    put(root / "home/job/ignored", "*.log\n")
    put(root / "home/hooks/pre-commit", "#!/bin/sh\necho checked\n").chmod(0o755)
    session = open_session()
    clean(session, "git status")
    host("""git config include.path login; git config --add include.path ~/job/login
        git config core.excludesFile '~/job/ignored'; git config core.hooksPath ~/hooks""")
    work = "touch a.log; git status -s; git commit -qm a --allow-empty; git log -1 --format=%an"
    assert clean(session, work) == "checked\nJob"
    assert BASIC not in session.output("git config -l")
    assert fails(session, f"cat {put(root / 'home/job/other')}")
    files = [str(repository / ".git/login"), str(root / "home/job/login")]
    session.call("session.grant", grant={"files": {"read": files}})
    assert session.output("git config -l").count(BASIC) == 2


def test_a_config_that_commands_could_write_opens_nothing(host, open_session, workspace, root):
    notes = put(root / "home/notes")
    open_session().output("git init -q")
    host(f"git init -q a; for r in . a; do git -C $r config core.excludesFile {notes}; done")
    for folder in (workspace, workspace / "a"):
        assert fails(open_session(folder), f"cat {notes}")


def test_borrowed_objects_are_one_grant_away(repository, host, open_session, root):
    host("git clone -q . ~/first; git clone -q --shared ~/first ../second")
    session = open_session(repository.parent / "second")
    grant = session.run("git log")["denials"][0]["grant"]
    assert grant == {"files": {"read": [str(root / "home/first/.git/objects")]}}
    session.call("session.grant", grant=grant)
    clean(session, "git log")


@pytest.mark.parametrize(
    "line",
    [
        f'[branch "fix-token-{TOKEN}"]',
        f"merge = refs/heads/api_key={TOKEN}",
        f"signingkey = {TOKEN.upper()}",
        "url = git@git.example.com:a/token.git",
        "url = ssh://git@git.example.com/a.git",
        "url = https://someone@git.example.com/a.git",
        "helper = !gh auth git-credential",
        "access = basic",
        "repositoryformatversion = 0",
    ],
)
def test_what_is_no_secret(line):
    assert config.public_copy(f"[section]\n\t{line}\n".encode()) is None
