"""Real tools write what they need in the home, and the host's own folders do not change."""

import json
import os
import subprocess
import zipfile

import pytest

from sandbox.tools import HOSTS, put, snapshot


@pytest.fixture(params=["user", "brokered"])
def daemon(request, shared_daemons):
    wrapper, variables = HOSTS[request.param]
    return shared_daemons(wrapper, **variables)


@pytest.fixture
def home(root):
    (root / "home").mkdir()
    return root / "home"


@pytest.fixture
def env(daemon, home, root):
    (root / "run").mkdir()
    return {
        "HOME": str(home),
        "XDG_RUNTIME_DIR": str(root / "run"),
        "PATH": f"{daemon.env['PATH']}:{home}/go/bin:{home}/.local/bin",
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")),
    }


@pytest.fixture
def inside(open_session, env, home):
    def run(script):
        before = snapshot(home)
        argv = ["bash", "-ec", f"exec 2>&1; {script}"]
        ran = open_session(env=env).call("process.run", argv=argv)
        output = ran["stdout"].decode()
        assert ran["exit_code"] == 0, output
        assert snapshot(home) == before
        return output

    return run


@pytest.fixture
def outside(env, workspace):
    def run(script):
        options = {"cwd": workspace, "env": env, "text": True, "stdin": subprocess.DEVNULL}
        return subprocess.check_output(["bash", "-ec", script], **options)

    return run


def archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as made:
        for name, text in files.items():
            made.writestr(name, text)


def test_maven_validates_with_the_users_settings(inside, home, workspace):
    put(
        home / ".m2/settings.xml",
        """<settings><servers><server><id>a</id><password>correct-horse-7</password></server>
        </servers><profiles><profile><id>p</id><properties><label>Mine</label></properties>
        </profile></profiles><activeProfiles><activeProfile>p</activeProfile></activeProfiles>
        </settings>""",
    )
    put(
        workspace / "pom.xml",
        """<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>b</artifactId>
        <version>1</version><name>${label}</name></project>""",
    )
    output = inside("mvn -B -o validate; cat ~/.m2/settings.xml; test -d ~/.m2/repository")
    assert "Building Mine 1" in output and "correct-horse" not in output


def test_uv_runs_and_installs_tools(inside, outside, workspace):
    info = "hello-1.0.dist-info"
    files = {
        "hello.py": "def main(): print('hello')",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: hello\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nhello = hello:main\n",
        f"{info}/RECORD": "",
    }
    archive(workspace / "wheels/hello-1.0-py3-none-any.whl", files)
    options = "-q --no-index --find-links wheels hello"
    outside(f"uvx {options}")
    assert inside(f"uvx {options}; uv tool install {options}; hello") == "hello\n" * 2


def test_go_gets_and_installs_and_finds_the_hosts_modules(inside, outside, root, workspace):
    sources = {
        "Library": 'package library\nconst Word = "built"',
        "tool": 'package main\nfunc main() { println("installed") }',
    }
    for name, source in sources.items():
        module = f"example.invalid/{name}"
        folder = root / f"proxy/example.invalid/{name.replace('L', '!l')}/@v"
        files = {"go.mod": f"module {module}\n", "a.go": source}
        archive(folder / "v1.0.0.zip", {f"{module}@v1.0.0/{n}": t for n, t in files.items()})
        put(folder / "v1.0.0.mod", files["go.mod"])
        put(folder / "v1.0.0.info", '{"Version": "v1.0.0"}')
        put(folder / "list", "v1.0.0\n")
    main = 'package main\nimport "example.invalid/Library"\nfunc main() { println(library.Word) }'
    put(workspace / "main.go", main)
    outside(f"go env -w GOPROXY=file://{root}/proxy GOSUMDB=off GOTOOLCHAIN=local")
    outside("go mod init m; go get example.invalid/Library")
    script = "GOPROXY=off go run .; go get example.invalid/tool; go install example.invalid/tool"
    output = inside(f'{script}; mkdir -p "$(go env GOPATH)/pkg/sumdb/x"; tool')
    assert output.startswith("built\n") and output.endswith("installed\n")


def test_micromamba_makes_an_environment(inside, outside, workspace):
    outside("micromamba create -qy --offline -p ./hosts")
    inside("micromamba create -qy --offline -p ./env")
    assert (workspace / "env/conda-meta").is_dir()


def test_cargo_installs(inside):
    script = "cargo new -q --vcs none made; cargo install -q --offline --path made"
    assert inside(f"{script} 2>&-; ~/.cargo/bin/made") == "Hello, world!\n"


def test_gradle_runs_the_users_init_scripts(inside, home, workspace):
    put(home / ".gradle/init.d/greet.gradle", "println 'from init.d'")
    put(workspace / "settings.gradle", "")
    assert "from init.d" in inside("gradle -q --no-daemon --offline help")


@pytest.mark.parametrize("first", ["inside", "outside"])
def test_pnpm_takes_the_other_sides_node_modules(first, inside, outside, workspace):
    for name in "abc":
        put(workspace / f"{name}/package.json", json.dumps({"name": name, "version": "1.0.0"}))
    put(workspace / "package.json", "{}")
    sides = [inside, outside, inside] if first == "inside" else [outside, inside, outside]
    for name, side in zip("abc", sides, strict=True):
        side(f"pnpm add --offline file:./{name}")
    assert {"a", "b", "c"} <= set(os.listdir(workspace / "node_modules"))
    assert not (workspace / ".pnpm-store").exists()
