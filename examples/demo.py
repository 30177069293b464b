"""Corral's main job: real commands in a scratch workspace, through a private daemon."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corral

ROUNDS = 200


def heading(text: str) -> None:
    print(f"\n== {text}")


def run(session: corral.Session, command: str) -> corral.ExecResult:
    result = session.exec(command)
    print(f"$ {command}\n{result.output}[exit {result.exit_code}]")
    return result


def expect(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"The demo failed: expected that {claim}.")


def work(session: corral.Session, workspace: Path) -> None:
    heading("A command that works")
    result = run(session, "printf 'pear\\napple\\n' | sort | tee fruit.txt")
    expect((workspace / "fruit.txt").exists(), "the workspace is writable")
    print(f"Sandbox: profile {result.sandbox.profile}, tier {result.sandbox.tier}")


def trespass(session: corral.Session, workspace: Path) -> None:
    heading("A command that the sandbox stops")
    precious = workspace.parent / "precious.txt"
    precious.write_text("keep me")
    run(session, "rm ../precious.txt")
    expect(precious.exists(), "a file outside the workspace is safe")
    print("The file outside the workspace is still there.")


def drive_repl(session: corral.Session) -> None:
    heading("A Python REPL, driven as a model would")
    arguments = {"cmd": "PYTHON_BASIC_REPL=1 python3 -q", "tty": True, "yield_time_ms": 500}
    repl = session.call("exec_command", arguments).exec
    assert repl is not None
    screen = repl.output
    for line, wait_ms in [("6 * 7\n", 250), ("exit()\n", 10_000)]:
        keys = {"session_id": repl.process_id, "chars": line, "yield_time_ms": wait_ms}
        result = session.call("write_stdin", keys)
        screen += result.exec.output if result.exec else result.output
    print(screen.rstrip())
    expect("42" in screen, "the REPL answers")


def cancel_tree(session: corral.Session) -> None:
    heading("Cancelling a process tree, with a child that detaches and one that ignores SIGTERM")
    command = "setsid sleep 600 & (trap '' TERM; exec sleep 600) & wait"
    print(f"$ {command}")

    def sleepers() -> int:
        return session.exec("cat /proc/[0-9]*/comm").output.split().count("sleep")

    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.call, "exec_command", {"cmd": command}, call_id="tree")
        while (before := sleepers()) < 2 and not call.done():
            time.sleep(0.01)
        session.cancel("tree")
    after = sleepers()
    print(f"[{call.result().status}] Sleeping children: {before} before, {after} after.")
    expect((before, after) == (2, 0), "the whole tree ends")


def measure(session: corral.Session) -> None:
    heading(f"The latency of `bash -c true`, median of {ROUNDS} interleaved runs")
    sandboxed, plain = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        session.exec("true", shell="bash")
        middle = time.perf_counter()
        subprocess.run(["bash", "-c", "true"], capture_output=True, check=True)
        plain.append(time.perf_counter() - middle)
        sandboxed.append(middle - start)
    ours, theirs = statistics.median(sandboxed), statistics.median(plain)
    print(f"subprocess.run, no sandbox  {theirs * 1000:5.2f} ms")
    print(f"Corral, sandboxed           {ours * 1000:5.2f} ms ({ours / theirs:.2f} times)")


def main() -> None:
    # Not in /tmp: the sandbox has its own, so there would be nothing outside to protect.
    with tempfile.TemporaryDirectory(
        prefix="corral-demo-", dir="/var/tmp", ignore_cleanup_errors=True
    ) as scratch:
        workspace = Path(scratch, "workspace")
        workspace.mkdir()
        # The daemon's log and the workspace's caches go away with the scratch folder too.
        os.environ.update(XDG_STATE_HOME=f"{scratch}/state", XDG_CACHE_HOME=f"{scratch}/cache")
        with corral.connect(private=True) as client, client.session(cwd=workspace) as session:
            work(session, workspace)
            trespass(session, workspace)
            drive_repl(session)
            cancel_tree(session)
            measure(session)


if __name__ == "__main__":
    try:
        main()
    except corral.CorralError as error:
        sys.exit(f"corral: {error}")
