"""Work with many files, on the tier for hosts with no user namespaces."""

import io
import shutil
import tarfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import corral
from measure import Bench, Figure, run

_SOURCES = Path(__file__).parents[1] / "native/src"
_BUILD = "cc -O2 -D_GNU_SOURCE -I../src -pthread $(find ../src/{cell,common} -name '*.c') -o cell"
_UNPACK = "tar -xf ../files.tar"
_FILES = 10_000


def _prepare(workspace: Path) -> None:
    shutil.copytree(_SOURCES, workspace / "src")
    with tarfile.open(workspace / "files.tar", "w") as archive:
        for number in range(_FILES):
            entry = tarfile.TarInfo(f"package-{number // 100}/file-{number}.js")
            entry.size = 1000
            archive.addfile(entry, io.BytesIO(b"x" * entry.size))


def _in_a_new_folder(workspace: Path, action: Callable[[Path], object]) -> float:
    (folder := workspace / "out").mkdir()
    began = time.perf_counter()
    action(folder)
    seconds = time.perf_counter() - began
    shutil.rmtree(folder)
    return seconds


def _confined(session: corral.Session, script: str, folder: Path) -> None:
    result = session.exec(script, workdir=str(folder))
    if result.exit_code != 0:
        raise RuntimeError(result.output)


def _plain(script: str, folder: Path) -> None:
    run("bash", "-c", script, cwd=folder)


def measure(bench: Bench) -> Iterator[Figure]:
    _prepare(bench.workspace)
    with bench.daemon(CORRAL_TIER="brokered") as daemon, daemon.session() as session:
        for name, script, bound in (("a C build", _BUILD, 1.08), ("unpacking", _UNPACK, 2.5)):
            ways = {
                "no sandbox": partial(_plain, script),
                "exec": partial(_confined, session, script),
            }
            actions = {
                f"brokered: {name}, {way}": partial(_in_a_new_folder, bench.workspace, action)
                for way, action in ways.items()
            }
            plain, ours = bench.interleave(actions, 7).values()
            yield Figure(f"brokered: {name}, to no sandbox", ours.p50 / plain.p50, at_most=bound)
