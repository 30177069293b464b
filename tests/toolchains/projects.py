"""A tiny project for each toolchain, with its mirror and the settings that a mirror's user has.

Each is a row of docs/reference/toolchains.md.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from sandbox.tools import put
from toolchains import registries

INSTALLED = Path(__file__).parents[2] / "build/toolchains"  # By the script `install`.
DEBIAN_JARS = Path("/usr/share/maven-repo")


class Site(NamedTuple):
    workspace: Path
    home: Path
    served: Path
    url: str  # Of `served`.

    def write(self, files):
        for name, text in files.items():
            put(self.workspace / name, text)


class Project(NamedTuple):
    title: str
    program: str  # Whose version the table gives.
    flag: str
    commands: tuple[str, ...]
    success: str  # What the last command prints only if a test ran and passed.
    prepare: Callable[[Site], None]
    denial: str | None  # What Corral must say of a project that it is meant to stop.


PROJECTS: dict[str, Project] = {}


def project(title, program, flag, *commands, success, denial=None):
    def add(prepare):
        name = prepare.__name__
        PROJECTS[name] = Project(title, program, flag, commands, success, prepare, denial)

    return add


def found(folder, pattern):
    return sorted(folder.glob(pattern)) or pytest.skip(f"{folder} has no {pattern}")


PYPROJECT = """
[project]
name = "app"
version = "1"
description = ""
requires-python = ">=3.11"
dependencies = ["tiny", "pytest"]
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
"""
APP = {
    "app.py": "from tiny import answer\n",
    "test_app.py": "import app\ndef test_answer(): assert app.answer == 42\n",
}


def python(site, more=""):
    registries.python(site.served, found(INSTALLED, "packages/*.whl"))
    settings = f"[global]\nindex-url = {site.url}\ntrusted-host = site.test\n"
    put(site.home / ".config/pip/pip.conf", settings)
    site.write({"pyproject.toml": PYPROJECT + more, **APP})


@project(
    "Python, with its own pip",
    "python3",
    "--allow pypi",
    "python3 -m venv .venv",
    ".venv/bin/pip install .",
    ".venv/bin/pytest",
    success="1 passed",
)
def pip(site):
    python(site)


@project("uv", "uv", "--allow pypi", "uv sync", "uv build", "uv run pytest", success="1 passed")
def uv(site):
    python(site)
    put(site.home / ".config/uv/uv.toml", f'[[index]]\nurl = "{site.url}"\ndefault = true\n')


@project(
    "Poetry",
    "poetry",
    "--allow pypi",
    "poetry install",
    "poetry build",
    "poetry run pytest",
    success="1 passed",
)
def poetry(site):
    python(site, f'[[tool.poetry.source]]\nname = "mirror"\nurl = "{site.url}"\n')


@project(
    "conda",
    "conda",
    "--allow conda",
    "conda create -y -n app tiny",
    "conda run -n app make",
    success="42 is right",
)
def conda(site):
    registries.conda(site.served / "own")
    put(site.home / ".condarc", f"channel_alias: {site.url}\nchannels: [own]\n")
    makefile = """test:
\tpython3 -m compileall app.py
\tPYTHONPATH=$(CONDA_PREFIX)/lib python3 -c 'import app; print(app.answer, "is right")'
"""
    site.write({"Makefile": makefile, **APP})


def node(site, test="assert.equal(require('./built.json'), 42)", archives=()):
    registries.npm(site.served, site.url, archives)
    put(site.home / ".npmrc", f"registry={site.url}/\n")
    scripts = {
        "build": "node -p \"require('tiny').answer\" >built.json",
        "test": "node --test --test-reporter=tap",
    }
    source = f"const assert = require('assert'); require('node:test')(async () => {{ {test} }})"
    site.write({"package.json": json.dumps({"scripts": scripts}), "app.test.js": source})


@project(
    "npm", "npm", "--allow npm", "npm install tiny", "npm run build", "npm test", success="# pass 1"
)
def npm(site):
    node(site)


@project(
    "pnpm", "pnpm", "--allow npm", "pnpm add tiny", "pnpm build", "pnpm test", success="# pass 1"
)
def pnpm(site):
    node(site)


@project(
    "Yarn", "yarn", "--allow npm", "yarn add tiny", "yarn build", "yarn test", success="# pass 1"
)
def yarn(site):
    node(site)
    put(site.home / ".yarnrc", f'registry "{site.url}/"\n')


@project(
    "Rust",
    "cargo",
    "--allow cargo",
    "cargo build",
    "cargo test",
    success="1 passed",
)
def rust(site):
    registries.cargo(site.served, site.url)
    source = f'source.crates-io.replace-with = "m"\nsource.m.registry = "sparse+{site.url}/"\n'
    put(site.home / ".cargo/config.toml", source)
    site.write(
        {
            "Cargo.toml": 'package = {name = "app", edition = "2021"}\ndependencies.tiny = "1"\n',
            "src/main.rs": "fn main() {}\n#[test] fn answer() { assert_eq!(tiny::ANSWER, 42) }",
        }
    )


@project("Go", "go", "--allow go", "go mod tidy", "go build", "go test", success="PASS")
def go(site):
    registries.go(site.served)
    put(site.home / ".config/go/env", f"GOPROXY={site.url}\nGOSUMDB=off\n")
    test = "func TestAnswer(t *testing.T) { if answer != 42 { t.Fail() } }"
    main = "const answer = tiny.Answer\nfunc main() {}"
    site.write(
        {
            "go.mod": "module app\n",
            "main.go": f'package main\nimport "example.test/tiny"\n{main}\n',
            "main_test.go": f'package main\nimport "testing"\n{test}\n',
        }
    )


def java(site):
    """The mirror serves Debian's jars, which have JUnit and Maven's plugins."""
    found(DEBIAN_JARS, "junit/junit/4.x")
    site.served.symlink_to(DEBIAN_JARS)
    test = "@org.junit.Test public void answer() { org.junit.Assert.assertEquals(42, App.answer); }"
    site.write(
        {
            "src/main/java/App.java": "class App { static int answer = 42; }",
            "src/test/java/AppTest.java": f"public class AppTest {{ {test} }}",
        }
    )


@project("Maven", "mvn", "--allow maven", "mvn test", success="Tests run: 1, Failures: 0")
def maven(site):
    java(site)
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{site.url}</url></mirror>"
    put(site.home / ".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors></settings>")
    plugins = ""
    for name in ("maven-resources-plugin", "maven-compiler-plugin", "maven-surefire-plugin"):
        version = found(DEBIAN_JARS, f"org/apache/maven/plugins/{name}/*")[0].name
        plugins += f"<plugin><artifactId>{name}</artifactId><version>{version}</version></plugin>"
    pom = f"""<project><modelVersion>4.0.0</modelVersion>
        <groupId>g</groupId><artifactId>app</artifactId><version>1</version>
        <properties><maven.compiler.source>11</maven.compiler.source>
        <maven.compiler.target>11</maven.compiler.target></properties>
        <dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId>
        <version>4.x</version></dependency></dependencies>
        <build><plugins>{plugins}</plugins></build></project>"""
    site.write({"pom.xml": pom})


@project("Gradle", "gradle", "--allow maven", "gradle build", success="answer PASSED")
def gradle(site):
    java(site)
    repository = f"maven {{ url = '{site.url}'; allowInsecureProtocol = true }}"
    script = f"allprojects {{ repositories {{ {repository} }} }}"
    put(site.home / ".gradle/init.d/mirror.gradle", script)
    build = """plugins { id 'java' }
        dependencies { testImplementation 'junit:junit:4.x' }
        test { testLogging.events 'passed' }"""
    site.write({"settings.gradle": "", "build.gradle": build})


@project(
    "C, with CMake",
    "cmake",
    "--allow-host site.test",
    "cmake -B build",
    "cmake --build build",
    "ctest --test-dir build",
    success="0 tests failed out of 1",
)
def c(site):
    registries.tarred(site.served / "tiny.tgz", "w:gz", {"tiny/tiny.c": "int answer = 42;\n"})
    lists = f"""cmake_minimum_required(VERSION 3.24)
        project(app C)
        include(FetchContent)
        FetchContent_Declare(tiny URL {site.url}/tiny.tgz)
        FetchContent_MakeAvailable(tiny)
        add_executable(app app.c ${{tiny_SOURCE_DIR}}/tiny.c)
        enable_testing()
        add_test(answer app)
    """
    main = "extern int answer;\nint main(void) { return answer != 42; }\n"
    site.write({"CMakeLists.txt": lists, "app.c": main})


@project(
    "PostgreSQL", "postgres", "--allow-host site.test", "sh test.sh", success="42\n42\nstopped"
)
def postgresql(site):
    put(site.served / "tiny.sql", "CREATE TABLE tiny AS SELECT 42 AS answer;")
    script = f"""set -e
        curl -fsSO {site.url}/tiny.sql
        initdb --no-sync data
        sockets=$(mktemp -d)
        pg_ctl -D data -l log -o "-k $sockets" start
        export PGDATABASE=postgres
        psql -h $sockets -f tiny.sql
        for host in $sockets localhost; do psql -h $host -Atc 'TABLE tiny'; done
        pg_ctl -D data --silent stop
        echo stopped
    """
    site.write({"test.sh": script})


# Chromium would otherwise call its maker's servers.
BROWSE = """
const server = require('http').createServer((_, response) => response.end(
    `<html><button onclick="this.innerText = ${require('./built.json')}">Ask</button>`))
await new Promise(ready => server.listen(0, ready).unref())
const browser = await require('playwright-core').chromium.launch({
    executablePath: require('child_process').execSync('command -v chromium').toString().trim(),
    args: ['--disable-gpu', '--disable-quic', '--no-first-run', '--disable-background-networking',
        '--disable-component-update', '--disable-sync'],
    chromiumSandbox: %s,
})
try {
    const page = await browser.newPage()
    await page.goto(`http://localhost:${server.address().port}`)
    await page.click('button')
    assert.equal(await page.innerText('button'), '42')
    await page.screenshot({path: 'page.png'})
} finally {
    await browser.close()
}
"""
WITH_BROWSER = (
    "chromium",
    "--allow npm",
    "npm install tiny playwright-core",
    "npm run build",
    "npm test",
)


@project("Headless Chromium, with Playwright", *WITH_BROWSER, success="# pass 1")
def chromium(site):
    node(site, BROWSE % "false", found(INSTALLED, "packages/playwright-core-*.tgz"))


@project(
    "The same, with Chromium's own sandbox on",
    *WITH_BROWSER,
    success="# pass 1",
    denial="--no-sandbox",
)
def nested(site):
    node(site, BROWSE % "true", found(INSTALLED, "packages/playwright-core-*.tgz"))
