"""Hands a command to a keeper."""

import os
from typing import TYPE_CHECKING, NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.local.process.command import Command, launch_error
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.local.terminal.terminal import open_screen
from corral_native import cell
from corral_native.cell import Message, SpawnMode, Type

if TYPE_CHECKING:
    from corral_daemon.local.terminal.screen import Screen

_ROOM_FOR_TMPDIR = 256
_BRIEF_SECONDS = 1


class Launched(NamedTuple):
    keeper: Keeper
    outputs: list[int]  # stdout, and stderr unless it is merged.
    input: int | None
    exited: Message | None = None  # The keeper's word, if the command is over already.
    screen: "Screen | None" = None


async def launch(sandbox: Sandbox, command: Command, peer: Peer | None = None) -> Launched:
    """If this raises, nothing of the command is left.

    For a model's command this also waits some milliseconds for the exit, and has `peer` hold back
    its events meanwhile.
    """
    own = [f"PWD={command.cwd}", f"CORRAL_TOOL_CALL_ID={command.call_id}"]
    strings = cell.pack_strings([command.cwd, *command.argv, *own]) + command.variables
    if len(strings) > cell.MAX_STRINGS - _ROOM_FOR_TMPDIR:
        raise Refusal("limit", f"arguments and variables exceed {cell.MAX_STRINGS >> 20} MiB")
    screen = open_screen(command.rows, command.cols) if command.tty else None
    # Each idle keeper may have been killed or altered since it was last used.
    for _ in range(limits.IDLE_KEEPERS + 2):
        keeper = await sandbox.keeper(command.profile)
        tmp = b"" if b"\0TMPDIR=" in b"\0" + command.variables else keeper.view.tmp_variable
        if launched := await _try(keeper, command, strings + tmp, peer, sandbox.poller):
            return launched._replace(screen=screen) if screen else launched
    raise Refusal("launch_failed", "another command keeps killing or altering the keepers")


async def _try(
    keeper: Keeper, command: Command, strings: bytes, peer: Peer | None, poller: Poller
) -> Launched | None:
    """None if the keeper certainly did not start the command."""
    ours: list[int] = []
    try:
        brief = command.for_model and not (command.tty or command.stdin or command.stream)
        brief &= command.timeout is None or command.timeout > _BRIEF_SECONDS
        sent = _send(keeper, command, strings, ours, brief)
        if not sent:
            answer = None
        elif brief and peer and peer.hold_beginnings() and poller.wait_in_place(keeper.channel.fd):
            answer = keeper.channel.receive_nowait()
        else:
            answer = await _first_word(keeper, poller)
    except BaseException as error:
        _close(ours)
        await keeper.destroy()
        if isinstance(error, OSError):
            raise Refusal("launch_failed", f"cannot start a process: {error.strerror}") from None
        raise

    if brief and answer and answer.type == Type.EXITED:
        return Launched(keeper, ours, None, answer)
    if command.tty:
        master = ours[0] if ours else answer and answer.fd
        if answer and answer.type == Type.DONE and isinstance(master, int):
            os.set_blocking(master, False)
            return Launched(keeper, [master], master)
    elif sent and (answer is None or answer.type == Type.DONE):
        # With no answer, the command may have killed its keeper. Its process reports that.
        return (
            Launched(keeper, ours[:-1], ours[-1]) if command.stdin else Launched(keeper, ours, None)
        )

    _close(ours)
    await keeper.destroy()
    if not sent or (answer and answer.type == Type.ALTERED):
        return None
    if answer and answer.type == Type.FAILED:
        raise launch_error(command, *answer.values[:2])
    raise Refusal("launch_failed", "the command's terminal was lost as it started")


async def _first_word(keeper: Keeper, poller: Poller) -> Message | None:
    poller.brief_waits += 1
    try:
        return await keeper.channel.receive()
    except trio.Cancelled:
        # It may have been running for a while, and is owed a SIGTERM and its output. The caller
        # meets the cancellation again at its next wait.
        with trio.move_on_after(limits.GRACE_SECONDS, shield=True):
            return await keeper.channel.receive()
        raise
    finally:
        poller.brief_waits -= 1


def _send(keeper: Keeper, command: Command, strings: bytes, ours: list[int], brief: bool) -> bool:
    theirs: list[int] = []
    try:
        if command.tty and keeper.view.cell.private:
            master, slave = keeper.view.cell.private.open_terminal()
            ours.append(master)
            theirs.append(slave)
        elif not command.tty:
            for _ in range(1 if command.for_model else 2):
                read, write = os.pipe()
                ours.append(read)
                theirs.append(write)
            if command.stdin:
                read, write = os.pipe()
                ours.append(write)
                theirs.append(read)
        fds = theirs[:1] + theirs if command.for_model and not command.tty else theirs
        mode = (
            SpawnMode.BRIEFLY if brief else SpawnMode.TERMINAL if command.tty else SpawnMode.PIPES
        )
        values = (mode, len(command.argv), command.umask, command.rows, command.cols)
        sent = keeper.channel.send(Type.SPAWN, values, strings, fds)
    finally:
        _close(theirs)
    for fd in ours:
        os.set_blocking(fd, False)
    return sent


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
