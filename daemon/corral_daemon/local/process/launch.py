"""Hands a command to a keeper.

A keeper is reused, and lives beside commands that may have killed it or changed its limits since
its last use. Trying the next keeper is safe only when this one certainly did not start the
command. When that is unknown, the command counts as started, and its process reports the loss.
"""

import errno
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.executor.process import ExecPlan
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder, private_home
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.local.workspace.protection.service import Watched
from corral_daemon.policy.defaults import PRIVATE_HOME
from corral_daemon.policy.profile import Profile
from corral_native import cell
from corral_native.cell import Message, SpawnMode, Stage, Type

_ROOM_FOR_TMPDIR = 256
_ARGUMENT_BYTES = 128 * limits.KIB  # The kernel's limit for one, with its NUL.
_SHELL_AND_OPTION = re.compile(r"(.*/)?(ba|da|z)?sh -[a-z]*c[a-z]*")


class Launched(NamedTuple):
    keeper: Keeper
    outputs: list[int]  # stdout, and stderr unless it is merged.
    input: int | None
    exited: Message | None = None  # The keeper's message, if the command is over already.
    watched: Watched | None = None  # Sees that it leaves nothing for the host to run.


async def launch(
    sandbox: Sandbox,
    plan: ExecPlan,
    profile: Profile,
    variables: bytes,
    umask: int,
    brief_for: Peer | None,
) -> Launched:
    """If this raises, nothing of the command is left.

    With `brief_for`, the client that waits for the result, the keeper's first message is the exit
    if that comes within some milliseconds.
    """
    own = (f"PWD={plan.cwd}", f"CORRAL_TOOL_CALL_ID={plan.call_id}")
    argv = plan.argv
    strings = cell.pack_strings([plan.cwd, *argv, *own]) + variables
    if len(strings) >= _ARGUMENT_BYTES:
        argv = _with_script_in_parts(argv)
        strings = cell.pack_strings([plan.cwd, *argv, *own]) + variables
    if len(strings) > cell.MAX_STRINGS - _ROOM_FOR_TMPDIR:
        raise Refusal("limit", f"arguments and variables exceed {cell.MAX_STRINGS >> 20} MiB")
    has_tmpdir = variables.startswith(b"TMPDIR=") or b"\0TMPDIR=" in variables
    mode = SpawnMode.BRIEFLY if brief_for else SpawnMode.PIPES
    if plan.tty:
        mode = SpawnMode.TERMINAL
    values = (mode, len(argv), umask, plan.rows, plan.cols)

    for _ in range(limits.IDLE_KEEPERS + 2):
        keeper = await sandbox.keeper(profile)
        tmpdir = b"" if has_tmpdir else keeper.view.tmp_variable
        ours: list[int] = []
        try:
            sent = _send(keeper, plan, values, strings + tmpdir, ours)
            answer = await _first_message(keeper, sandbox.poller, brief_for) if sent else None
        except OSError as error:
            await _abandon(keeper, ours)
            raise Refusal("launch_failed", f"cannot start a process: {error.strerror}") from None
        except BaseException:
            await _abandon(keeper, ours)
            raise

        if brief_for and answer and answer.type == Type.EXITED:
            return Launched(keeper, ours, None, answer)
        launched = _started(keeper, plan, ours, answer) if sent else None
        if launched:
            return launched
        await _abandon(keeper, ours)
        if answer and answer.type == Type.FAILED:
            raise _launch_error(plan, keeper.view.paths, *answer.values[:2])
        if sent and not (answer and answer.type == Type.ALTERED):
            raise Refusal("launch_failed", "the command's terminal was lost as it started")
    raise Refusal("launch_failed", "another command keeps killing or altering the keepers")


def _with_script_in_parts(argv: Sequence[str]) -> Sequence[str]:
    """A shell's script that is too long for one argument goes in several, which the shell joins.

    A file or a pipe would take its stdin or change its `$0`. This keeps those, and line numbers.
    """
    if len(argv) < 3 or not _SHELL_AND_OPTION.fullmatch(" ".join(argv[:2])):
        return argv
    shell, option, script, *arguments = argv
    if len(os.fsencode(script)) < _ARGUMENT_BYTES:
        return argv
    size = _ARGUMENT_BYTES // 4 - 1  # A character has up to four bytes.
    parts = [script[start : start + size] for start in range(0, len(script), size)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    name, *rest = arguments or [shell]
    return [shell, option, f'eval "shift {len(parts)};{joined}"', name, *parts, *rest]


def _send(
    keeper: Keeper, plan: ExecPlan, values: tuple[int, ...], strings: bytes, ours: list[int]
) -> bool:
    """Adds the daemon's ends of the command's pipes or terminal to `ours`, also if it fails."""
    theirs: list[int] = []
    try:
        if not plan.tty:
            for _ in range(1 if plan.for_model else 2):
                read, write = os.pipe()
                ours.append(read)
                theirs.append(write)
            if plan.stdin:
                read, write = os.pipe()
                ours.append(write)
                theirs.append(read)
        elif keeper.view.cell.private:  # Otherwise the cell has terminals of its own.
            master, slave = keeper.view.cell.private.open_terminal()
            ours.append(master)
            theirs.append(slave)
        one_pipe_for_both = plan.for_model and not plan.tty
        fds = theirs[:1] + theirs if one_pipe_for_both else theirs
        sent = keeper.channel.send(Type.SPAWN, values, strings, fds)
    finally:
        for fd in theirs:
            os.close(fd)
    for fd in ours:
        os.set_blocking(fd, False)
    return sent


async def _first_message(keeper: Keeper, poller: Poller, brief_for: Peer | None) -> Message | None:
    channel = keeper.channel
    if brief_for and brief_for.is_only_call() and poller.wait_in_place(channel.fd):
        return channel.receive_nowait()
    poller.brief_waits += 1
    try:
        return await channel.receive()
    except trio.Cancelled:
        # It may have been running for a while, and is owed a SIGTERM and its output. The caller
        # meets the cancellation again at its next wait.
        with trio.move_on_after(limits.GRACE_SECONDS, shield=True):
            return await channel.receive()
        raise
    finally:
        poller.brief_waits -= 1


def _started(
    keeper: Keeper, plan: ExecPlan, ours: list[int], answer: Message | None
) -> Launched | None:
    """None unless the command may be running, and can be read."""
    if answer and answer.type != Type.DONE:
        return None
    if not plan.tty:
        # With no answer, the command may have killed its keeper.
        if plan.stdin:
            return Launched(keeper, ours[:-1], ours[-1])
        return Launched(keeper, ours, None)
    if answer is None:
        return None
    master = ours[0] if ours else answer.fd
    if master is None:
        return None
    os.set_blocking(master, False)
    return Launched(keeper, [master], master)


async def _abandon(keeper: Keeper, ours: list[int]) -> None:
    for fd in ours:
        os.close(fd)
    await keeper.destroy()


def _launch_error(plan: ExecPlan, paths: ResolvedPaths, error: int, stage: int) -> Refusal:
    reason = os.strerror(error) if 0 < error < 4096 else "unknown error"
    wanted = os.path.realpath(os.path.join(plan.cwd, plan.argv[0] if stage == Stage.EXEC else ""))
    if error == errno.EACCES and private_home(paths, wanted):
        reason += f" ({PRIVATE_HOME}; to open {wanted}, use --read or grant files.read)"
    if stage == Stage.CWD:
        return Refusal("launch_failed", f"cannot enter the folder {plan.cwd}: {reason}")
    if stage != Stage.EXEC:
        return Refusal("launch_failed", f"cannot start a process: {reason}")
    if error == errno.ENOENT:
        is_there = "/" in plan.argv[0] and os.path.isfile(wanted)
        if is_there and not private_folder(paths, wanted):
            reason = "its interpreter was not found. Check its #! line, and that no CR ends it"
        else:
            reason = "command not found"
        return Refusal("command_not_found", f"{plan.argv[0]}: {reason}")
    if error == errno.E2BIG:
        reason += " (the kernel allows 128 KiB for one, and about 2 MiB for all; use a file)"
    return Refusal("not_executable", f"{plan.argv[0]}: {reason}")
