"""`deny` and `read_only` take patterns."""

import pytest

from corral_daemon.policy import patterns
from git.helpers import clean, on_hosts
from harness import RpcError
from sandbox.tools import fails, is_denied, put, replace


@pytest.mark.parametrize(
    ("text", "matching", "others"),
    [
        ("**/*.pem", "a.pem x/y/.pem", "a.pem.txt a.pem/x"),
        ("*.{key,p12}", "a.key .b.p12", "x/a.key"),
        ("a/**/b/*/c?", "a/b/x/c1 a/b/b/b/c1", "a/b/c1 b/x/c1"),
        ("**/keys/**", "keys x/keys", "keys2"),
        ("[!a]b", "bb", "ab"),
    ],
)
def test_what_matches(text, matching, others):
    split = map(patterns.split, patterns.spellings(f"/w/{text}"))
    every = [patterns.Pattern(folder, parts, True, "") for folder, parts in split]
    for name in (*matching.split(), *others.split()):
        assert any(each.matches(f"/w/{name}") for each in every) == (name in matching.split()), name


def test_matches_are_denied_as_they_come_and_change(open_session, workspace, root):
    files = [put(workspace / "a/b/key.pem"), put(root / "data/x/token")]
    session = open_session(profile={"files": {"deny": ["**/*.pem", f"{root}/data/*/token"]}})
    assert all(is_denied(session, file) for file in files)
    replace(files[0])
    files += (put(workspace / "node_modules/p/new.pem"), put(root / "data/y/token"))
    assert all(is_denied(session, file) for file in files)
    assert fails(session, "mv a/b/key.pem a/b/key") and not is_denied(
        session, put(workspace / "pem")
    )
    assert not any(is_denied(open_session(profile="workspace"), file) for file in files)
    with pytest.raises(RpcError, match="no grant can open"):
        session.call("session.grant", grant={"files": {"read": [str(files[0])]}})

    since = session.call("checkpoint.create")["checkpoint"]
    files[0].unlink()
    assert session.call("checkpoint.diff", since=since)["omitted"]


def test_read_only_matches_and_their_grant(open_session, workspace):
    put(workspace / "a/x.lock", "one")
    session = open_session(profile={"files": {"read_only": ["**/*.lock"]}})
    assert session.output("cat a/x.lock") == "one"
    (denial,) = session.run("echo two >a/x.lock")["denials"]
    session.call("session.grant", grant=denial["grant"])
    clean(session, "echo two >a/x.lock")


@on_hosts("user")
def test_a_files_exact_name_is_no_pattern(open_session, workspace):
    named, other = put(workspace / "app/[id]/key"), put(workspace / "app/i/key")
    session = open_session(profile={"files": {"deny": ["app/[id]/key"]}})
    assert fails(session, f"cat '{named}'") and not is_denied(session, other)
    for text in ("**.pem", "*/../x", "{a", "$HOME/*.pem"):
        with pytest.raises(RpcError, match=r"files\.deny"):
            open_session(profile={"files": {"deny": [text]}})
