"""Corral builds for aarch64. Nothing here runs what it builds."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from corral_daemon.local.sandbox import seccomp_filter
from corral_native.cell import Broker

SOURCE = Path(__file__).parents[2] / "native/src"
COMPILER = "aarch64-linux-gnu-gcc"
FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", f"-I{SOURCE}"]
EM_AARCH64 = 183
AARCH64, X86_64 = 0xC000_00B7, 0xC000_003E
ALLOW, NOTIFY, KILL, ENOSYS, EPERM = 0x7FFF_0000, 0x7FC0_0000, 0x8000_0000, 0x5_0026, 0x5_0001
# From the kernel's asm-generic/unistd.h, not from libseccomp.
IOCTL, MOUNT, OPENAT, READ, UNSHARE, CONNECT = 29, 40, 56, 63, 97, 203
MSEAL, FCHMODAT2, UNASSIGNED = 462, 452, 1000  # libseccomp cannot name them all.
TIOCSTI, CLONE_NEWUSER = 0x5412, 0x1000_0000


@pytest.mark.parametrize(
    ("part", "kind"), [("cell", "-pthread"), ("preload", "-shared"), ("extension", "-shared")]
)
def test_the_c_compiles_and_links_with_no_warning(tmp_path, part, kind):
    if not shutil.which(COMPILER):
        pytest.skip(f"{COMPILER} is not installed")
    sources = [path for folder in (part, "common") for path in (SOURCE / folder).rglob("*.c")]
    argv = [COMPILER, *FLAGS, "-fPIC", kind, *sources, "-o", tmp_path / "built"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert struct.unpack_from("<H", (tmp_path / "built").read_bytes(), 18) == (EM_AARCH64,)


def answer(descriptor, number, *arguments, machine=AARCH64):
    """Runs a filter as the kernel would. It knows the instructions that libseccomp emits."""
    code = list(struct.iter_unpack("<HBBI", os.pread(descriptor, 1 << 16, 0)))
    assert len(code) <= 4096
    call = struct.pack("<II7Q", number, machine, 0, *arguments, *[0] * (6 - len(arguments)))
    at = value = 0
    while True:
        operation, if_true, if_false, constant = code[at]
        at += 1
        if operation == 0x06:
            return constant
        if operation == 0x20:
            [value] = struct.unpack_from("<I", call, constant)
        elif operation == 0x54:
            value &= constant
        elif operation == 0x05:
            at += constant
        else:
            holds = {0x15: value == constant, 0x25: value > constant, 0x35: value >= constant}
            at += if_true if holds[operation] else if_false


BROKERED = Broker.ENFORCES | Broker.CONNECTS


@pytest.mark.parametrize("abi", [2, 9])
@pytest.mark.parametrize(
    "broker", [Broker.NONE, Broker.CONNECTS, Broker.TRACES, BROKERED, BROKERED | Broker.TRACES]
)
def test_the_filter_builds_with_that_machines_numbers(abi, broker):
    programs = seccomp_filter.programs(abi, broker, "AARCH64")
    calls, arguments, notify = programs[0], programs[1], programs[-1]
    assert [answer(calls, call) for call in (READ, OPENAT, MOUNT)] == [ALLOW, ALLOW, ENOSYS]
    assert [answer(calls, call) for call in (MSEAL, UNASSIGNED)] == [ALLOW, ENOSYS]
    assert {answer(program, READ, machine=X86_64) for program in programs} == {KILL}
    assert [answer(arguments, IOCTL, 0, request) for request in (TIOCSTI, 0)] == [EPERM, ALLOW]
    if Broker.TRACES in broker:
        sent = [(UNSHARE, CLONE_NEWUSER), (MOUNT,), (OPENAT,), (UNASSIGNED,), (IOCTL, 0, TIOCSTI)]
        assert {answer(notify, *call) for call in sent} == {NOTIFY}
    else:
        assert answer(arguments, UNSHARE, CLONE_NEWUSER) == EPERM
    if broker:
        assert [answer(notify, c) for c in (CONNECT, READ, MSEAL)] == [NOTIFY, ALLOW, ALLOW]
    if Broker.ENFORCES in broker:
        assert answer(notify, FCHMODAT2) == NOTIFY
