"""Network sets, against mirrors that keep their files on another host."""

import json
from functools import partial

import pytest

from harness import PYTHON, RpcError
from network.lab import PUBLIC, Web
from network.mirrors import Files, put_npm_package, put_wheel
from sandbox.tools import put

PRIVATE = "10.1.2.3"
PIP = f"{PYTHON} -m pip --disable-pip-version-check install --retries 0 --target lib tiny"


@pytest.fixture
def home(root):
    return root / "own-home"


@pytest.fixture
def user(daemon, open_session, home):
    """Opens a session for a user whose settings are in `home`."""

    def open(*allow, env=(), **settings):
        variables = {**daemon.env, "HOME": str(home), **dict(env)}
        return open_session(profile={"network": {"allow": allow}}, env=variables, **settings)

    return open


def hosts_of(session):
    rules = session.call("policy.show")["rules"]
    return {rule["value"] for rule in rules if rule["key"] == "network.allow"}


@pytest.fixture
def mirror(serve, names, root, home):
    """A private index and its file server, which pip is set to. Gives their hosts."""
    names["site.test"] = names["other.test"] = [PRIVATE]
    index, files = (serve(partial(Files, directory=root / n), PRIVATE) for n in ("index", "files"))
    put_wheel(root / "files")
    link = f'<a href="http://other.test:{files.port}/tiny-1.0-py3-none-any.whl">tiny</a>'
    put(root / "index/tiny/index.html", link)
    settings = f"index-url = http://site.test:{index.port}/\ntrusted-host = site.test other.test"
    put(home / ".config/pip/pip.conf", f"[global]\n{settings}\n[install]\n{settings}\n")
    ports = {"site.test": index.port, "other.test": files.port}
    return {f"{each}:{port}" for name, port in ports.items() for each in (name, PRIVATE)}


@pytest.mark.parametrize("tier", ["namespaces", "brokered"])
def test_pip_installs_from_a_private_mirror(user, mirror, workspace):
    session = user("@pypi")
    assert hosts_of(session) == mirror
    session.output(PIP)
    assert (workspace / "lib/tiny.py").exists()


def test_one_denial_or_one_question_covers_the_set(user, mirror, client, lab):
    session = user()
    (denial,) = session.run(PIP)["denials"]
    assert denial["grant"] == {"network": {"allow": ["@pypi"]}}
    assert not lab.lookups
    session.call("session.grant", grant=denial["grant"])
    session.output(PIP)

    asked = []
    client.handlers["approval.request"] = lambda p: asked.append(p) or {"decision": "approved"}
    user(approval="on-request").output(f"{PIP} --no-cache-dir")
    assert [set(request["grant"]["network"]["allow"]) for request in asked] == [mirror]


def test_npm_follows_the_users_settings_and_not_the_workspaces(
    daemon, user, serve, root, home, workspace
):
    registry, files = (serve(partial(Files, directory=root / "served")) for _ in range(2))
    put_npm_package(root / "served", f"http://other.test:{files.port}")
    put(root / "served/npm", (root / "served/tiny").read_text())
    put(home / ".npmrc", f"registry=http://site.test:{registry.port}/\n")
    for name in (".npmrc", "global"):
        put(workspace / name, "@planted:registry=http://planted.test/\n")
    put(workspace / "package.json", "{}")
    put(workspace / "bin/npm", f"#!/bin/sh\ntouch {root}/ran\n").chmod(0o755)
    planted = {
        "PATH": f"{workspace}/bin:{daemon.env['PATH']}",
        "npm_config_globalconfig": f"{workspace}/global",
    }
    session = user("@npm", env=planted)
    assert hosts_of(session) == {f"site.test:{registry.port}", f"other.test:{files.port}"}
    assert not (root / "ran").exists()
    session.output("rm bin/npm; npm install --no-audit --no-update-notifier --fetch-retries 0 tiny")

    put(home / ".npmrc", "registry=https://moved.test/\n")
    session = user("@npm", env=planted)
    assert hosts_of(session) == {"moved.test:443"}
    assert "moved.test did not answer" in session.run("true")["notices"][0]


def test_a_public_registry_cannot_open_an_inner_address(user, serve, names, home):
    names["inner.test"], inner = [PRIVATE], serve(address=PRIVATE)

    class Registry(Web):
        def do_GET(self):
            self.answer(json.dumps({"dl": f"http://inner.test:{inner.port}"}).encode())

    port = serve(Registry).port
    settings = f"""source.crates-io.replace-with = "m"
        source.m.registry = "sparse+http://{PUBLIC}:{port}/"\r\n"""
    put(home / ".cargo/config.toml", f"\ufeff{settings}")
    assert hosts_of(user("@cargo", env={"PATH": "/usr/bin"})) == {f"{PUBLIC}:{port}"}
    assert not inner.seen


def test_a_redirect_to_the_files_is_followed(user, serve, web, home):
    class Redirect(Web):
        def do_GET(self):
            self.answer(b"", 302, Location=f"http://other.test:{web.port}{self.path}")

    port = serve(Redirect).port
    mirror = f"<mirrorOf>*</mirrorOf><url>http://site.test:{port}/m2</url>"
    put(
        home / ".m2/settings.xml",
        f"<settings><mirrors><mirror>{mirror}</mirror></mirrors></settings>",
    )
    assert hosts_of(user("@maven")) == {f"site.test:{port}", f"other.test:{web.port}"}


def test_what_cannot_be_found_is_said(user, home):
    assert "@go has no hosts" in user("@go", env={"PATH": "/nowhere"}).run("true")["notices"][0]
    with pytest.raises(RpcError, match="no set is named '@pip'; there are @pypi, @npm"):
        user("@pip")
    put(home / ".m2/settings.xml", "<settings>")
    with pytest.raises(RpcError, match="@maven: cannot read"):
        user("@maven")
