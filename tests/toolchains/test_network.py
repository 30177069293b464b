"""Real toolchains against local mirrors, with one set and no other setup."""

import json
import os
import shutil
from functools import partial

import pytest

from network.conftest import certificate, daemon, lab, names, serve, web  # noqa: F401
from network.mirrors import Files
from sandbox.tools import put
from toolchains.registries import tarred, zipped

# ruff: noqa: F811

pytestmark = pytest.mark.parametrize("tier", ["namespaces", "brokered"])

FETCH = """
import java.net.*;
class Fetch {
    public static void main(String[] urls) throws Exception {
        System.out.println(NetworkInterface.getByName("lo").isLoopback());
        for (String url : urls) {
            var request = java.net.http.HttpRequest.newBuilder(URI.create(url));
            var body = java.net.http.HttpResponse.BodyHandlers.ofString();
            request.header("Authorization", "Bearer " + System.getenv("ACCESS"));
            var client = java.net.http.HttpClient.newHttpClient();
            System.out.print(client.send(request.build(), body).body());
        }
    }
}
"""


@pytest.fixture
def home(root):
    return root / "own-home"


@pytest.fixture
def user(daemon, open_session, home):
    def open(program, profile, **variables):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        rustup = os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
        env = {**daemon.env, "HOME": str(home), "RUSTUP_HOME": rustup, **variables}
        return open_session(profile=profile, env=env)

    return open


@pytest.fixture
def mirror(serve, root):
    """The URL at which root/served is."""
    return f"http://site.test:{serve(partial(Files, directory=root / 'served')).port}"


def only(name):
    return {"network": {"allow": [name]}}


def test_the_jvm_sends_a_credential_and_is_denied_by_name(
    user, serve, certificate, root, workspace
):
    server = serve(tls=certificate[0])
    put(workspace / "Fetch.java", FETCH)
    profile = {"credentials": [{"env": "ACCESS", "hosts": ["site.test"]}]}
    roots = str(put(root / "roots.pem", certificate[1]))
    session = user("java", profile, ACCESS="only-for-the-server", SSL_CERT_FILE=roots)
    ran = session.run(f"java Fetch.java https://site.test:{server.port} https://other.test")
    assert "true\nhello\n" in ran["output"], ran["output"]
    assert server.seen[0][2]["Authorization"] == "Bearer only-for-the-server"
    assert "other.test" in [denial["target"] for denial in ran["denials"]]


def put_pom(root, rest=""):
    ids = "<groupId>g</groupId><artifactId>tiny</artifactId><version>1</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{ids}{rest}</project>"
    put(root / "served/g/tiny/1/tiny-1.pom", pom)
    return ids


def test_maven(user, mirror, root, home, workspace):
    parent = f"<parent>{put_pom(root, '<packaging>pom</packaging>')}</parent>"
    project = f"<modelVersion>4.0.0</modelVersion>{parent}<artifactId>app</artifactId>"
    put(workspace / "pom.xml", f"<project>{project}</project>")
    entry = f"<mirror><id>m</id><mirrorOf>central</mirrorOf><url>{mirror}</url></mirror>"
    settings = f"<settings><mirrors>{entry}</mirrors></settings>"
    put(home / ".m2/settings.xml", settings)
    # The JVM takes its home from the account, and not from $HOME.
    command = (
        f"mvn -B -s {put(workspace / 'settings.xml', settings)} -Dmaven.repo.local=m2 validate"
    )
    (denial,) = (
        d for d in user("mvn", "workspace").run(command)["denials"] if "test" in d["target"]
    )
    assert denial["grant"] == only("@maven")
    user("mvn", only("@maven")).output(f"rm -r m2; {command}")


def test_gradle(user, mirror, root, home, workspace):
    put_pom(root)
    zipped(root / "served/g/tiny/1/tiny-1.jar", {"a": ""})
    repository = f"repositories {{ maven {{ url '{mirror}'; allowInsecureProtocol = true }} }}"
    put(home / ".gradle/init.d/mirror.gradle", f"allprojects {{ {repository} }}")
    put(workspace / "settings.gradle", "")
    build = (
        "configurations { c }; dependencies { c 'g:tiny:1' }; println configurations.c.files.name"
    )
    put(workspace / "build.gradle", f"{repository}\n{build}")
    session = user("gradle", only("@maven"))
    id = session.start("bash", "-c", "gradle -q -g gradle-home help 2>&1; echo ended")
    assert b"tiny-1.jar" in session.read_until(id, b"ended")


def test_go(user, mirror, root, home, workspace):
    module = root / "served/example.test/tiny/@v"
    put(module / "v1.0.0.info", '{"Version": "v1.0.0"}')
    text = put(module / "v1.0.0.mod", "module example.test/tiny\n").read_text()
    zipped(module / "v1.0.0.zip", {"example.test/tiny@v1.0.0/go.mod": text})
    put(workspace / "go.mod", "module app\n")
    session = user("go", only("@go"), GOPROXY=f"{mirror},direct", GOSUMDB="off")
    session.output("go mod download example.test/tiny@v1.0.0")


def test_cargo(user, mirror, root, home, workspace):
    manifest = '[package]\nname = "%s"\nversion = "1.0.0"\n'
    files = {"tiny-1.0.0/Cargo.toml": manifest % "tiny", "tiny-1.0.0/src/lib.rs": ""}
    digest = tarred(root / "served/tiny/1.0.0/download", "w:gz", files)
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}
    put(root / "served/ti/ny/tiny", json.dumps(entry))
    put(root / "served/config.json", json.dumps({"dl": mirror.replace("site", "other")}))
    source = f'source.crates-io.replace-with = "m"\nsource.m.registry = "sparse+{mirror}/"\n'
    put(home / ".cargo/config.toml", source)
    put(workspace / "Cargo.toml", manifest % "app" + '[dependencies]\ntiny = "1"\n')
    put(workspace / "src/lib.rs", "")
    user("cargo", only("@cargo")).output("cargo fetch")


def test_micromamba(user, mirror, root, home, workspace):
    package = {"name": "tiny", "version": "1", "build": "0", "build_number": 0, "depends": []}
    files = {"info/index.json": json.dumps(package), "info/files": "tiny\n", "tiny": ""}
    archive = root / "served/own/noarch/tiny-1-0.tar.bz2"
    package |= {"sha256": tarred(archive, "w:bz2", files), "size": archive.stat().st_size}
    put(archive.with_name("repodata.json"), json.dumps({"packages": {archive.name: package}}))
    put(home / ".condarc", f"channel_alias: {mirror}\nchannels: [own]\n")
    session = user("micromamba", only("@conda"))
    session.output("HOME=$PWD micromamba create -y -p ./env --no-rc -c " + f"{mirror}/own tiny")
    assert (workspace / "env/tiny").exists()
