"""The tutorial, followed from its first command to its last in one shell, in a new home folder."""

import os
import shlex
import shutil
import site
import subprocess
import sys

import pytest

from docs.pages import CHECKOUT, FENCED, TUTORIAL, exchanges
from ways.model import ScriptedModel, Use

NOT_IN_A_CLONE = shutil.ignore_patterns(
    ".*", "*venv*", "build", "dist", "__pycache__", "*.egg-info", "*.so", "*.o", "corral-cell"
)
TURNS = [
    [Use("exec_command", {"cmd": "wc -w notes.txt > ../reports/count.txt"})],
    "I wrote the word count to ../reports/count.txt.",
]
PROMPT = "Allow? [y/N] "
END = "<end of output>"
# pip really builds and installs Corral. It finds the dependencies here, and so needs no network.
# The setuptools that some Pythons put in a new environment is too old to build it.
LEND_DEPENDENCIES = (
    "pip uninstall --quiet --yes setuptools; "
    f"printf '%s\\n' {shlex.join(site.getsitepackages())} > "
    '"$(echo "$VIRTUAL_ENV"/lib/python*/site-packages)/dependencies.pth"'
)


def steps():
    """Each thing that the reader types, with the output that the page shows, if it shows any."""
    for language, text in FENCED.findall(TUTORIAL.read_text()):
        if language == "sh":
            for command in text.splitlines():
                yield f"{command} || exit", None
                if command.endswith("/activate"):
                    yield LEND_DEPENDENCIES, None
        elif language == "console":
            for command, shown in exchanges(text):
                if PROMPT in shown:  # An answer from a pipe is not echoed.
                    yield f"echo y | {command}", shown.replace(f"{PROMPT}y\n", PROMPT)
                else:
                    yield command, shown
        else:  # A file to save, whose first line is a comment with its name.
            name = text.partition("\n")[0].removeprefix("# ")
            yield f"printf %s {shlex.quote(text)} > {name}", ""


@pytest.fixture
def variables(root):
    home = root / "home"
    home.mkdir()
    # The tests' own environment stays off PATH, so that nothing can be installed into it.
    programs = root / "bin"
    programs.mkdir()
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))
    variables = {
        "HOME": str(home),
        "XDG_RUNTIME_DIR": str(root),
        "PATH": f"{programs}:{os.defpath}",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards.
        "OPENAI_API_KEY": "none",
        "MODEL": "scripted",
    }
    yield variables
    subprocess.run([sys.executable, "-m", "corral", "stop"], env=variables, capture_output=True)


@pytest.mark.timeout(600)
def test_the_tutorial_works_as_shown(root, variables):
    clone = shutil.copytree(CHECKOUT, root / "clone", ignore=NOT_IN_A_CLONE)
    typed = list(steps())
    script = root / "typed.sh"
    script.write_text("".join(f"{command}\necho '{END}'\n" for command, _ in typed))
    with ScriptedModel() as model:
        model.script = list(TURNS)
        # On a terminal, where `corral run` names what was denied.
        ran = subprocess.run(
            ["script", "-qec", f"bash {script} </dev/null", os.devnull],
            cwd=clone,
            env=variables | {"OPENAI_BASE_URL": model.url},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    *outputs, _ = ran.stdout.replace(variables["HOME"], "/home/me").split(f"{END}\n")
    assert len(outputs) == len(typed), ran.stdout
    for (command, shown), output in zip(typed, outputs, strict=True):
        if shown is not None:
            assert output.rstrip("\n") == shown.rstrip("\n"), command
    assert model.script == []
    assert (root / "home/corral-env/bin/corral").exists()
