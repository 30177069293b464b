"""Each way of installing gives a `corral` that works away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PARTS = ["client", "daemon", "native", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md"]
BUILT = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "*.o", "corral-cell")
PACKAGES = ["corral", "corral_daemon", "corral_native"]

pytestmark = pytest.mark.timeout(600)


def run(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(prefix="corral-", dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def source(scratch):
    """The working tree's sources, with nothing built."""
    copy = scratch / "source"
    copy.mkdir()
    for name in PARTS:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, copy / name, ignore=BUILT)
        else:
            shutil.copy(CHECKOUT / name, copy)
    return copy


def build(source, kind):
    run(sys.executable, "-m", "build", "--no-isolation", kind, cwd=source)
    [built] = (source / "dist").iterdir()
    return shutil.move(built, source.parent)


def check_install(requirement, scratch):
    home, workspace, prefix = scratch / "home", scratch / "work", scratch / "venv"
    home.mkdir()
    workspace.mkdir()
    venv.create(prefix, symlinks=True)
    # This lends the dependencies, but not the editable install: that needs its own .pth file run.
    [packages] = prefix.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    options = {"cwd": workspace, "env": env, "stdin": subprocess.DEVNULL}
    python, corral = prefix / "bin/python", prefix / "bin/corral"
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", "--no-compile", *offline, requirement, **options)
    shutil.rmtree(scratch / "source")

    for package in PACKAGES:
        origin = run(python, "-c", f"import {package} as p; print(p.__file__)", **options)
        assert origin.startswith(str(packages))
    try:
        script = "echo hello; touch inside; ! touch ../outside"
        assert run(corral, "run", "--", "sh", "-c", script, **options) == "hello\n"
    finally:
        run(corral, "stop", **options)
    assert (workspace / "inside").exists() and not (scratch / "outside").exists()


def test_wheel(source, scratch):
    wheel = build(source, "--wheel")
    assert "-cp311-abi3-" in wheel
    with zipfile.ZipFile(wheel) as archive:
        assert archive.getinfo("corral_native/corral-cell").external_attr >> 16 & 0o111
        assert archive.read("corral_native/corral-cell").count(b"\x7fELF") == 2  # With its library.
        assert {f"{package}/py.typed" for package in PACKAGES} <= set(archive.namelist())
    check_install(wheel, scratch)


@pytest.mark.parametrize(
    ("libc", "machine", "has_wheel"),
    [
        (("glibc", "2.36"), "x86_64", True),
        (("glibc", "2.27"), "aarch64", True),
        (("glibc", "2.26"), "x86_64", False),
        (("glibc", "2.36"), "riscv64", False),
        (("", ""), "x86_64", False),  # musl, before Python 3.14.
        (("musl", "1.2.5"), "x86_64", False),
    ],
)
def test_pyghostty_is_required_only_where_it_has_a_wheel(source, libc, machine, has_wheel):
    host = f"platform.libc_ver = lambda: {libc}; platform.machine = lambda: {machine!r}"
    describe = "setuptools.build_meta.prepare_metadata_for_build_wheel('.')"
    program = f"import platform, setuptools.build_meta; {host}; {describe}"
    run(sys.executable, "-c", program, cwd=source)
    [metadata] = source.glob("*.dist-info/METADATA")
    lines = metadata.read_text().splitlines()
    assert ("Requires-Dist: pyghostty==0.1.3" in lines) == has_wheel
    assert "Requires-Dist: trio>=0.30" in lines


def test_sdist(source, scratch):
    check_install(build(source, "--sdist"), scratch)


def test_git_url(source, scratch):
    shutil.copy(CHECKOUT / ".gitignore", source)
    env = {"PATH": os.environ["PATH"], "HOME": str(scratch)}
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=source, env=env)
    check_install(f"git+{source.as_uri()}", scratch)
