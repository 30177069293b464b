"""The manual's examples, run as they are printed, in a small project."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from corral.cli._parser import parse
from docs.pages import CHECKOUT, examples, exchanges
from harness import UNPRIVILEGED
from sandbox.tools import put
from ways.model import ScriptedModel, Use

PROJECT = {
    "Makefile": (
        "lint test docs:\n\t@true\npublish:\n"
        "\t@for n in index.html $$(seq 11); do touch /srv/site/$$n; done 2>/dev/null; "
        "curl -s https://cdn.example.org; cat ~/.netrc 2>/dev/null\n"
    ),
    "src/app.py": 'def greet(name):\n    print("Hi", name)\n',
    "test_app.py": "def test_it(): pass\n",
    "out/keep": "",
    "../before/agent.toml": "",
    "agent.toml": "",
    "main.toml": 'files.deny = ["/srv/app/keys"]',
    "proposed.toml": 'network.allow = ["*.example.org"]',
}
# What the Python examples take for granted.
GIVEN = """
import corral, types
weather = types.SimpleNamespace(highs=lambda city: [21.5, 19.0])
look_up = lambda url, number: f"{url}/{number}"
client = corral.connect()
session = client.session(cwd=".")
"""
MODELS = """
import anthropic, openai
openai, claude, model = openai.OpenAI(), anthropic.Anthropic(), "scripted"
history = [{"role": "user", "content": "Go."}]
"""
COMMAND = [Use("exec_command", {"cmd": "echo $((6 * 7))"})]
# For each: the model's turns, code that goes on from the example, and what all that prints.
PYTHON = {
    "README python 1": ([], "", "operation='write'"),
    "guide/sdk python 5": (
        ["Done."],
        """
with corral.connect() as client, client.session(on_agent=run) as session:
    session.call("spawn_agent", {"task_name": "t", "message": "Go."}, namespace="collaboration")
    print(session.call("wait_agent", namespace="collaboration").text, session.receive())""",
        "Done.",
    ),
    "guide/sdk python 1": ([COMMAND], "print(history[-1])", "42"),
    "guide/sdk python 2": ([COMMAND, "Done."], "print(history)", "42"),
    "guide/sdk python 3": ([], "print(session.exec('touch /data/out/f; echo $?').output)", "0\n"),
    "guide/sdk python 4": ([], "", "1 passed"),
    "guide/sdk python 6": ([], "", "0 b'apple\\npear\\n' 11"),
    "guide/sdk python 7": (["Done."], "", "Done."),
    "guide/remote python 1": ([], "", "Linux"),
    "guide/terminals python 1": ([], "", "42"),
    "guide/tools python 1": ([], "print(session.call('forecast', {'city': 'O'}).text)", "[21.5]"),
    "guide/tools python 2": ([], "print(setup({'url': 'u'}).tools[0](7))", "u/7"),
    "guide/undo python 1": ([], "print('os' in open('src/app.py').read())", "+import os\n\nFalse"),
    "reference/code-mode python 1": ([], "", "[0,0]"),
    "reference/patches python 1": ([], "print(open('src/app.py').read())", '"Hello"'),
    "reference/sdk python 1": ([], "", "0 b'apple\\npear\\n'"),
}
# Where each file goes, if it is not a profile. None: it is another program's.
FILES = {
    "guide/agents toml 1": None,
    "guide/review toml 1": "python.test.toml",
    "guide/tools toml 1": "config.toml",
    "guide/tools toml 2": None,
    "reference/hooks json 1": "hooks.json",
    "reference/network toml 2": "config.toml",
    "reference/profiles toml 3": "requirements.toml",
    "reference/rules python 1": "rules/example.rules",
}
# These wait for a person, or need the daemon to be on the host's network.
ONLY_PARSED = {"login", "logout", "attach", "--follow", "--tty", "doctor"}
ONLY_PARSED |= {"claude", "codex"}  # tests/real_agents runs these.


def is_run_here(name):
    """tests/frameworks and tests/programs run those of the frameworks' guide."""
    return name not in FILES and not name.startswith("guide/frameworks")


def each(found):
    return pytest.mark.parametrize(("name", "text"), found, ids=[name for name, _ in found])


@pytest.fixture
def daemon(start_daemon, root):
    """With no network at all, as the examples name real hosts."""
    requirements = put(root / "home/.config/corral/requirements.toml", "")
    return start_daemon([*UNPRIVILEGED, "--unshare-net"], CORRAL_REQUIREMENTS=str(requirements))


@pytest.fixture
def local(daemon, root):
    """Puts the tests' own folders in the place of those that the examples name."""
    places = {"/srv/": f"{root}/srv/", "/data": f"{root}/data", "/home/me": str(daemon.home)}

    def replace(text):
        for named, own in places.items():
            text = re.sub(f"(?<=[ '\"\n]){named}", own, text)
        return text

    for folder in (root / "srv/site", root / "data/out", daemon.home / "datasets/out"):
        folder.mkdir(parents=True)
    put(daemon.home / ".netrc", "secret")
    put(daemon.home / ".bash_history", "secret")
    put(daemon.home / ".ssh/id_ed25519", "secret")
    for path, text in PROJECT.items():
        put(daemon.workspace / path, replace(text))
    return replace


@pytest.fixture(autouse=True)
def ssh(daemon, root):
    """Stands for the one that leads to `build-box`."""
    put(root / "bin/ssh", '#!/bin/sh\nshift; exec "$@"').chmod(0o700)
    daemon.env["PATH"] = f"{root}/bin:{daemon.env['PATH']}"


def run(daemon, *argv, **variables):
    env = {**daemon.env, "LANG": "C.UTF-8", **variables}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(argv, cwd=daemon.workspace, env=env, text=True, **options)


@each([example for example in examples("python") if is_run_here(example.name)])
def test_python(name, text, daemon, local):
    turns, sequel, printed = PYTHON[name]
    if text.startswith("async with"):
        body = "".join(f"    {line}\n" for line in text.splitlines())
        text = f"import asyncio\nasync def main():\n{body}asyncio.run(main())\n"
    given = GIVEN + MODELS if turns else GIVEN
    with ScriptedModel() as model:
        model.script = list(turns)
        variables = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
        for provider in ("OPENAI", "ANTHROPIC"):
            variables |= {f"{provider}_BASE_URL": model.url, f"{provider}_API_KEY": "none"}
        ran = run(daemon, sys.executable, "-c", local(given + text + sequel), **variables)
    assert (ran.returncode, model.script) == (0, []), ran.stdout
    assert printed in ran.stdout


@each([*examples("toml", "json"), *(e for e in examples("python") if e.name in FILES)])
def test_files(name, text, daemon, local):
    place = FILES.get(name, "profiles/example.toml")
    if place is None:
        assert tomllib.loads(text)
        return
    path = put(daemon.config / place, local(text))
    if place.endswith(".test.toml"):
        put(path.with_name("python.toml"), (CHECKOUT / "examples/profiles/python.toml").read_text())
        ran = daemon.cli("policy", "test", path)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    elif place == "hooks.json":
        put(daemon.home / "bin/check-command", "#!/bin/sh\necho no >&2; exit 2").chmod(0o700)
        assert daemon.session().exec("true")["status"] == "blocked"
    else:
        session = daemon.session(profile=str(path) if name not in FILES else "workspace")
        assert session.output("echo ran") == "ran\n"
        if "git push" in text or '"push"' in text:
            assert "pull request" in session.exec("git push origin main")["output"]


@each([example for example in examples("sh") if "\ncorral " in f"\n{example.text}"])
def test_command_lines(name, text, daemon, local):
    if "git commit" in text:
        put(daemon.home / ".gitconfig", "[user]\nname = n\nemail = n@example.invalid\n")
        assert run(daemon, "sh", "-c", "git init && git add .").returncode == 0
    for line in local(text).splitlines():
        if line.startswith("corral "):
            argv = shlex.split(line, comments=True)
            assert parse(argv[1:]).main
            if ONLY_PARSED.isdisjoint(argv):
                ran = run(daemon, *argv)
                assert ran.returncode == 0 or "curl: (56)" in ran.stdout, ran.stdout


def words(text):
    return sorted(re.sub(r"\w{3} \d\d \d\d:\d\d:\d\d|\b[0-9a-f]{16}\b", "VARIES", text).split())


@each(examples("console"))
def test_transcripts(name, text, daemon, local):
    for line, shown in exchanges(local(text)):
        ran = run(daemon, "bash", "-c", line)
        if not line.split()[-1].startswith(">"):  # The page leaves out that command's stderr.
            assert words(ran.stdout) == words(shown), ran.stdout
