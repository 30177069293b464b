"""Starting the cell program, and the messages that it speaks (native/src/common/protocol.h)."""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple

from corral_native import descriptors
from corral_native._core import ffi, lib

PROGRAM = os.path.join(os.path.dirname(__file__), "corral-cell")
STAGE = "/proc/fs"
OUTLINES = f"{STAGE}/own/outlines"
MAX_STRINGS: int = lib.MAX_STRINGS
KEEPER_HIDES: int = lib.KEEPER_HIDES
COPY_DESCRIPTORS = range(lib.COPY_DESCRIPTORS, lib.COPY_DESCRIPTORS + lib.COPY_DESCRIPTOR_COUNT)

_CHANNEL = 3
_ENCODING = sys.getfilesystemencoding()
_HEADER = struct.Struct("=HH5i")
_NO_VALUES = (0,) * 5
_MAX_PACKET = _HEADER.size + 2 * 4096  # The longest text is a path and a few words.
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_SEND_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)


def _hold_open(program: str) -> str:
    """A path that leads to it even after its environment has been deleted or upgraded."""
    try:
        with open(program, "rb") as file:
            return f"/proc/self/fd/{fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _CHANNEL + 1)}"
    except OSError:  # Starting it will say why.
        return program


_OPEN_PROGRAM = _hold_open(PROGRAM)


class Type(IntEnum):
    DONE = lib.MSG_DONE
    FAILED = lib.MSG_FAILED
    OPEN = lib.MSG_OPEN
    VIEW = lib.MSG_VIEW
    SOCKET = lib.MSG_SOCKET
    RESIZE = lib.MSG_RESIZE
    BUILD = lib.MSG_BUILD
    KEEPER = lib.MSG_KEEPER
    TERMINATE = lib.MSG_TERMINATE
    SWEEP = lib.MSG_SWEEP
    SPAWN = lib.MSG_SPAWN
    SIGNAL = lib.MSG_SIGNAL
    ALTERED = lib.MSG_ALTERED
    EXITED = lib.MSG_EXITED
    EMPTY = lib.MSG_EMPTY
    DENIED = lib.MSG_DENIED
    GIT = lib.MSG_GIT
    HANDOVER = lib.MSG_HANDOVER
    FILE_OPEN = lib.MSG_FILE_OPEN
    FILE_MKDIR = lib.MSG_FILE_MKDIR
    FILE_REMOVE = lib.MSG_FILE_REMOVE
    FILE_RENAME = lib.MSG_FILE_RENAME


class SpawnMode(IntEnum):
    PIPES = lib.SPAWN_PIPES
    BRIEFLY = lib.SPAWN_BRIEFLY
    TERMINAL = lib.SPAWN_TERMINAL
    FILE_SERVER = lib.SPAWN_FILE_SERVER


class Stage(IntEnum):
    SETUP = lib.STAGE_SETUP
    CWD = lib.STAGE_CWD
    EXEC = lib.STAGE_EXEC


class Do(IntEnum):
    UNSHARE = lib.STEP_UNSHARE
    RESTRICT_MOUNT = lib.STEP_RESTRICT_MOUNT
    BIND = lib.STEP_BIND
    TMPFS = lib.STEP_TMPFS
    SYMLINK = lib.STEP_SYMLINK
    COPY = lib.STEP_COPY
    OUTLINE = lib.STEP_OUTLINE
    ENTER = lib.STEP_ENTER
    DROP = lib.STEP_DROP
    RULESET = lib.STEP_RULESET
    ALLOW = lib.STEP_ALLOW
    ALLOW_CHILDREN = lib.STEP_ALLOW_CHILDREN
    ALLOW_PROC = lib.STEP_ALLOW_PROC
    STAND_INS = lib.STEP_STAND_INS
    ENFORCE = lib.STEP_ENFORCE
    ZONE = lib.STEP_ZONE
    GIT_FOLDER = lib.STEP_GIT_FOLDER
    GIT_NAME = lib.STEP_GIT_NAME
    BROKER = lib.STEP_BROKER
    FILTER = lib.STEP_FILTER


class Program(IntEnum):
    """The seccomp programs, numbered as a view is given them."""

    CALLS = lib.BUILD_CALLS
    ARGUMENTS = lib.BUILD_ARGUMENTS
    NOTIFY = lib.BUILD_NOTIFY


class Broker(IntFlag):
    NONE = 0
    ENFORCES = lib.BROKER_ENFORCES
    CONNECTS = lib.BROKER_CONNECTS
    TRACES = lib.BROKER_TRACES
    GUARDS_GIT = lib.BROKER_GUARDS_GIT
    ROUTES = lib.BROKER_ROUTES


class Zone(IntEnum):
    CLOSED = lib.ZONE_CLOSED
    READABLE = lib.ZONE_READABLE
    PROTECTED = lib.ZONE_PROTECTED
    WRITABLE = lib.ZONE_WRITABLE
    OWN = lib.ZONE_OWN
    DEVICE = lib.ZONE_DEVICE
    SHARED = lib.ZONE_SHARED
    PINNED = lib.ZONE_PINNED
    LISTABLE = lib.ZONE_LISTABLE
    SOCKET = lib.ZONE_SOCKET
    GIT_POINTER = lib.ZONE_GIT_POINTER


class GitKind(IntEnum):
    CLOSED = lib.GIT_CLOSED
    FOLDER = lib.GIT_FOLDER
    PLAIN = lib.GIT_PLAIN
    LOG = lib.GIT_LOG
    DRAFT = lib.GIT_DRAFT
    OBJECT = lib.GIT_OBJECT
    CHECKED = lib.GIT_CHECKED
    REF = lib.GIT_REF
    INDEX = lib.GIT_INDEX
    STATE = lib.GIT_STATE
    TODO = lib.GIT_TODO


class GitFlag(IntFlag):
    SHA256 = lib.GIT_SHA256
    HIDES = lib.GIT_HIDES


class GitQuestion(IntEnum):
    MAY_WRITE = lib.GIT_MAY_WRITE
    MAY_REMOVE = lib.GIT_MAY_REMOVE
    READ = lib.GIT_READ


class GitAnswer(IntEnum):
    ACCEPTED = lib.GIT_ACCEPTED
    UNCHANGED = lib.GIT_UNCHANGED


class Denied(IntEnum):
    READ = lib.DENIED_READ
    WRITE = lib.DENIED_WRITE
    REPLACE = lib.DENIED_REPLACE
    EXECUTE = lib.DENIED_EXECUTE
    CONNECT = lib.DENIED_CONNECT
    SIGNAL = lib.DENIED_SIGNAL
    IPC = lib.DENIED_IPC
    SYSCALL = lib.DENIED_SYSCALL


class Mount(IntFlag):
    READ_ONLY = lib.MOUNT_READ_ONLY
    DEVICES = lib.MOUNT_DEVICES
    CREATE = lib.MOUNT_CREATE
    RECURSIVE = lib.MOUNT_RECURSIVE


class Step(NamedTuple):
    """One thing that a view does to confine itself."""

    do: Do
    number: int = 0
    path: str = ""
    argument: str = ""


class Message(NamedTuple):
    type: int
    values: Sequence[int]
    text: bytes
    fd: int | None


def brokered_calls() -> list[tuple[str, str, int]]:
    """Each with the word for when it goes to the broker, and the argument that decides that."""
    rows = (line.split() for line in ffi.string(lib.brokered_calls()).decode().splitlines())
    return [(name, when, int(argument)) for name, when, argument in rows]


def pack_strings(strings: Iterable[str]) -> bytes:
    """The caller has checked that none holds a NUL."""
    return "\0".join([*strings, ""]).encode(_ENCODING, "surrogateescape")


def pack_steps(steps: Iterable[Step]) -> bytes:
    return pack_strings(f"{s.do:d}\0{s.number:d}\0{s.path}\0{s.argument}" for s in steps)


def start_program(channel: socket.socket) -> int:
    """Start a cell that holds nothing of the daemon's but `channel`, and return its pid."""
    return os.posix_spawn(
        _OPEN_PROGRAM,
        ["corral-cell"],
        {},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, channel.fileno(), _CHANNEL),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(_CHANNEL)),
        ],
    )


def start_remover(private_folder: str) -> int:
    """Start a process that only removes what a cell has left, and return its pid."""
    return os.posix_spawn(_OPEN_PROGRAM, ["corral-cell", private_folder], {})


def send(
    channel: socket.socket,
    type: Type,
    values: tuple[int, ...] = (),
    strings: bytes = b"",
    fds: Sequence[int] = (),
) -> None:
    values += _NO_VALUES[len(values) :]
    if len(strings) <= lib.MAX_INLINE_STRINGS:
        _send(channel, _HEADER.pack(type, False, *values) + strings, fds)
        return
    with open(descriptors.memfd_create("corral-strings"), "wb") as file:
        file.write(strings)
        file.flush()
        _send(channel, _HEADER.pack(type, True, *values), [*fds, file.fileno()])


def _send(channel: socket.socket, packet: bytes, fds: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    channel.sendmsg([packet], rights if fds else [], _SEND_FLAGS)


def receive(channel: socket.socket, *carriers: Type) -> Message | None:
    """The next message, or None if the peer has gone or talks nonsense. Never blocks.

    Only a message of a type in `carriers` may bring a descriptor.
    """
    try:
        packet, control, _, _ = channel.recvmsg(_MAX_PACKET, _ONE_DESCRIPTOR, _RECEIVE_FLAGS)
    except ConnectionResetError:
        return None
    fd = struct.unpack("i", control[0][2])[0] if control else None
    fields = _HEADER.unpack_from(packet) if len(packet) >= _HEADER.size else None
    if fd is not None and not (fields and fields[0] in carriers):
        os.close(fd)
        fd = None
    return Message(fields[0], fields[2:], packet[_HEADER.size :], fd) if fields else None
