"""A commit that must be signed names the grant that lets it be, and that grant is enough."""

import subprocess

import pytest

from git.helpers import commit, on_both_tiers
from harness import until

pytestmark = on_both_tiers


@pytest.fixture
def sign_with_the_named_grant(repository, open_session, host, client):
    def sign():
        host("git config commit.gpgSign true")
        ran = open_session().run(commit("a"))
        [denial] = ran["denials"]
        assert "must sign" in denial["evidence"]
        assert ran["exit_code"] and host("git log --format=%s") == "start"
        client.handlers["approval.request"] = lambda _: {"decision": "approved"}
        open_session(approval="on-failure").output(commit("a"))
        assert "gpgsig" in host("git cat-file commit HEAD")
        return denial["grant"]

    return sign


@pytest.fixture
def ssh_key(repository, host, root):
    host("mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key; git config gpg.format ssh")
    return root / "home/.ssh/key"


@pytest.mark.parametrize("suffix", ["", ".pub"])
def test_with_an_ssh_key(suffix, ssh_key, host, sign_with_the_named_grant):
    host(f"git config user.signingKey '~/.ssh/key{suffix}'")
    assert sign_with_the_named_grant() == {"files": {"read": [str(ssh_key), f"{ssh_key}.pub"]}}


@pytest.mark.parametrize("key", ["~/.ssh/key.pub", "key::$(cat ~/.ssh/key.pub)"])
def test_with_an_ssh_agent(key, ssh_key, host, env, root, sign_with_the_named_grant):
    socket = root / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            until(socket.exists)
            env["SSH_AUTH_SOCK"] = str(socket)
            host(f'ssh-add -q {ssh_key}; git config user.signingKey "{key}"')
            grant = sign_with_the_named_grant()
        finally:
            agent.terminate()
    assert grant["network"] == {"unix_sockets": [str(socket)]}
    assert str(ssh_key) not in grant.get("files", {}).get("read", [])


def test_with_gnupg(repository, host, open_session, sign_with_the_named_grant):
    try:
        host("gpg -q --batch --passphrase '' --quick-gen-key 'n <n@example.invalid>' ed25519")
        assert "private-keys" not in str(sign_with_the_named_grant())
    finally:
        host("gpgconf --kill all")
    until(lambda: not host("ls ~/.gnupg | grep -x S.gpg-agent || :"))
    assert "No agent is running" in open_session().exec(commit("b"))["output"]
