"""Python, C and Rust: build, test and debug under the default profile."""

import shutil
import sys
from pathlib import Path

import pytest

from harness import PYTHON

PYTHON_TESTS = """
import multiprocessing, sqlite3
from multiprocessing.shared_memory import SharedMemory
import pytest

@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]

def test_manager():
    with multiprocessing.get_context("spawn").Manager() as manager:
        assert manager.list([1])[0] == 1

def test_shared_memory():
    made = SharedMemory(create=True, size=1)
    made.buf[0] = 7
    assert (opened := SharedMemory(made.name)).buf[0] == 7
    made.unlink()

def test_databases(tmp_path):
    for path in (tmp_path / "a.db", "b.db"):
        assert sqlite3.connect(path).execute("pragma journal_mode=wal").fetchone() == ("wal",)
"""
C_PROJECT = {
    "Makefile": "CFLAGS = -g\nmain: main.o twice.o\n",
    "main.c": "#include <unistd.h>\nint twice(int);\nint main(void) { sleep(twice(300)); }\n",
    "twice.c": "int twice(int x) { return 2 * x; }\n",
}
RACE = """
import os
from concurrent.futures import ThreadPoolExecutor

def insist(call, folder):
    while True:
        try:
            return call(folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            print(error, flush=True)
            os._exit(1)

CALLS = [
    lambda folder: os.mkdir(f"{folder}/folder"),
    lambda folder: open(f"{folder}/file", "w").close(),
    lambda folder: os.link(f"{folder}/file", f"{folder}.link"),
    os.mkdir,
]
with ThreadPoolExecutor(len(CALLS)) as pool:
    for n in range(150):
        list(pool.map(insist, CALLS, [f"d{n}"] * len(CALLS)))
"""
PROMPT = r"\(gdb\) $"


def test_pytest_with_workers_in_a_venv(project, open_model, run, workspace):
    project({"test_it.py": PYTHON_TESTS})
    open_model().output(f"{PYTHON} -m venv --without-pip .venv")
    [packages] = workspace.glob(".venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parent.parent))
    argv = [".venv/bin/python", "-m", "pytest", "-q", "-p", "xdist", "-n", "2"]
    assert "5 passed" in run("--", "env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *argv)


@pytest.mark.timeout(600)
def test_corrals_own_build(project, open_model, workspace):
    project({}, "cc")
    checkout = Path(__file__).parents[2]
    built = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "*.o", "corral-cell")
    for name in ("client", "daemon", "native"):
        shutil.copytree(checkout / name, workspace / name, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(checkout / name, workspace)
    ran = open_model().session.exec(f"CFLAGS=-O0 {PYTHON} setup.py --quiet build_ext --inplace")
    assert ran.exit_code == 0, ran.output
    assert (workspace / "native/corral_native/corral-cell").is_file()


def test_make_in_parallel_and_then_gdb(project, open_model, run):
    project(C_PROJECT, "make", "cc", "gdb")
    assert "warning" not in run("--", "make", "-j4")
    model = open_model()
    assert "up to date" in model.output("make")

    gdb = model.exec("gdb -q -nx ./main", tty=True, wait_for=PROMPT)
    model.type(gdb, "break twice\n", wait_for=PROMPT)
    assert "twice (x=300)" in model.type(gdb, "run\n", wait_for=PROMPT).output
    assert "= 600" in model.type(gdb, "finish\n", wait_for=PROMPT).output
    model.type(gdb, "continue\n", wait_for="Continuing")
    model.output("until ps -o stat= -C main | grep -q S; do sleep 0.02; done")
    assert "SIGINT" in model.type(gdb, "\x03", wait_for=PROMPT).output
    assert "in main ()" in model.type(gdb, "backtrace\n", wait_for=PROMPT).output
    model.type(gdb, "quit\n", wait_for="y or n")
    assert model.type(gdb, "y\n").exit_code == 0


def test_cargo_fetches_a_dependency_and_tests(project, open_model, run, root, workspace):
    """Cargo writes to its home for that, which is the workspace's cache and not the user's."""
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'.format
    dependency = f'[dependencies]\nsix = {{ git = "file://{workspace}/six" }}\n'
    files = {
        "six/Cargo.toml": package("six"),
        "six/src/lib.rs": "pub const SIX: u8 = 6;",
        "Cargo.toml": package("tiny") + dependency,
        "src/lib.rs": "#[test] fn it_is() { assert_eq!(six::SIX, 6); }",
    }
    project(files, "cargo")
    open_model().output("cd six && git init -q && git add . && git commit -qm six")
    assert "1 passed" in run("--", "cargo", "test", "--lib")
    assert not (root / "home/.cargo").exists()


def test_threads_that_make_a_folder_and_fill_it_are_never_refused(project, run, workspace):
    """As npm does. Whichever call comes first, the other succeeds or finds no folder."""
    project({"race.py": RACE})
    run("--", sys.executable, "race.py")
    assert len(list(workspace.glob("*.link"))) == 150
