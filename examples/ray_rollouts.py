"""Spreads rollouts over a Ray cluster. Each starts from one checkpoint, and returns its diff.

    python examples/ray_rollouts.py --rollouts 100 --out diffs PROJECT -- COMMAND...

A rollout here is one command, which gets its number as $ROLLOUT. Put your agent's loop in `work`.
Every node needs Corral installed. The first worker on a node starts that node's daemon.
"""

import argparse
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util import ActorPool

import corral


class Rollout(NamedTuple):
    number: int
    node: str
    exit_code: int
    changed: corral.CheckpointDiff


async def work(session: corral.aio.Session, number: int, command: list[str]) -> int:
    ran = await session.run(command, env={"ROLLOUT": str(number)}, timeout=3600)
    return ran.exit_code


class Worker:
    """One process with many sessions, as a rollout mostly waits for a model or a command.

    A session ends with its connection. So if this process is lost, the daemon ends every command
    of its rollouts, and Ray runs those again.
    """

    def __init__(self, archive: bytes, command: list[str]) -> None:
        self._archive = archive
        self._command = command

    async def roll_out(self, number: int) -> Rollout:
        async with corral.aio.connect() as client, client.workspace(self._unpack) as workspace:
            exit_code = await work(workspace.session, number, self._command)
            return Rollout(
                number, ray.util.get_node_ip_address(), exit_code, await workspace.diff()
            )

    def _unpack(self, folder: str) -> None:
        subprocess.run(["tar", "-xpC", folder], input=self._archive, check=True)


def pack(project: Path, checkpoint: str | None) -> bytes:
    """The project as it was at that checkpoint, or as it is now."""
    with (
        corral.connect() as client,
        client.session(project) as session,
        tempfile.TemporaryDirectory() as folder,
    ):
        copy = session.restore(checkpoint or session.checkpoint("rollouts"), into=f"{folder}/start")
        if copy.unrecorded:
            raise SystemExit(f"the checkpoint lacks {', '.join(copy.unrecorded)}")
        return subprocess.check_output(["tar", "-cC", f"{folder}/start", "."])


def roll_out_all(archive: bytes, command: list[str], count: int, at_once: int) -> Iterator[Rollout]:
    nodes = sum(node["Alive"] for node in ray.nodes())
    remote: Any = ray.remote(Worker)
    options = remote.options(
        num_cpus=1,
        scheduling_strategy="SPREAD",
        max_concurrency=math.ceil(at_once / nodes),
        max_restarts=-1,
        max_task_retries=3,
    )
    stored = ray.put(archive)  # Each node fetches it once.
    workers = [options.remote(stored, command) for _ in range(nodes)]
    pool = ActorPool([workers[slot % nodes] for slot in range(at_once)])
    # The node's daemon may be lost too, and the next connection starts another.
    retried = {"retry_exceptions": [corral.CorralError]}
    yield from pool.map_unordered(
        lambda worker, number: worker.roll_out.options(**retried).remote(number), list(range(count))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("project", type=Path)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--checkpoint", help="one of `corral history` (default: a new one)")
    parser.add_argument("--rollouts", type=int, default=10)
    parser.add_argument("--sessions", type=int, default=10, help="how many run at once")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the diffs")
    options = parser.parse_args()

    archive = pack(options.project, options.checkpoint)
    options.out.mkdir(parents=True, exist_ok=True)
    ray.init(address="auto")
    began = time.monotonic()
    for done in roll_out_all(archive, options.command, options.rollouts, options.sessions):
        (options.out / f"{done.number}.diff").write_bytes(done.changed.diff)
        omitted = f", not in the diff: {done.changed.omitted}" if done.changed.omitted else ""
        print(f"rollout {done.number} on {done.node}: exit {done.exit_code}{omitted}")
    print(f"{options.rollouts / (time.monotonic() - began):.1f} rollouts a second")


if __name__ == "__main__":
    main()
