"""A token in a repository's config does not reach commands, and git goes on without it."""

import base64
import secrets

import pytest

from corral_daemon.local.workspace.git import config
from git.helpers import clean

TOKEN = secrets.token_hex(20)
BASIC = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
WITH_SECRETS = (
    f"git remote add origin https://oauth2:{TOKEN}@git.example.com/a.git; "
    f"git config http.https://git.example.com/.extraheader 'AUTHORIZATION: basic {BASIC}'"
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
    for each in (session, open_session(profile="workspace"), open_session(profile="read-only")):
        assert not leaks(each) and not leaks(each, "a/b")
    assert not leaks(open_session(root / "linked"))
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
