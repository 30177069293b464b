"""What the daemon reads from a cell. An input is a reader, a count of descriptors and a packet."""

import contextlib
import os
import socket
import struct
from types import SimpleNamespace

import trio

from corral_daemon.local.sandbox.broker import BrokerChannel
from corral_daemon.local.sandbox.channel import Channel, SetupError
from corral_daemon.local.sandbox.file_server import FileServer
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_native.cell import Denied, Type

_HEADER = struct.Struct("=HH5i")
_KEEPER = 7


def _say(channel, packet, descriptors):
    with open(__file__, "rb") as file:
        socket.send_fds(channel.far, [packet], [file.fileno()] * descriptors)


def _close(message):
    if message.fd is not None:
        os.close(message.fd)


async def _setup(packet, descriptors):
    with contextlib.closing(Channel()) as channel:
        _say(channel, packet, descriptors)
        try:
            done = await channel.expect_done()
        except SetupError:
            assert len(packet) < _HEADER.size or _HEADER.unpack_from(packet)[0] != Type.DONE
        else:
            kind, _, *values = _HEADER.unpack_from(packet)
            assert (kind, values, packet[_HEADER.size :]) == (Type.DONE, [*done.values], done.text)
            assert (done.fd is not None) == bool(descriptors)
            _close(done)


async def _file_server(packet, descriptors):
    for operation in (FileServer.mkdir, FileServer.remove, FileServer.status, FileServer.open):
        with contextlib.closing(Channel()) as channel, contextlib.suppress(OSError):
            _say(channel, packet, descriptors)
            result = await operation(FileServer(channel, None), "/file")
            if operation is FileServer.open:
                result.close()
            assert _HEADER.unpack_from(packet)[0] == Type.DONE


async def _broker(packet, descriptors):
    poller = SimpleNamespace(watch=lambda *_: None, forget=lambda _: None)
    with contextlib.closing(BrokerChannel(poller, ResolvedPaths(), None, tracing=False)) as reports:
        reports._ask_guard = _close  # It would answer from a thread.
        record = reports.begin(_KEEPER)
        _say(reports.channel, packet, descriptors)
        reports.read()
        for report in record.reports.values():
            kind, _, operation, keeper, call, _, _ = _HEADER.unpack_from(packet)
            assert (kind, keeper) == (Type.DENIED, _KEEPER)
            assert os.fsencode(report.target) == packet[_HEADER.size :]
            assert (report.operation, report.call) == (Denied(operation), call)


_READERS = (_setup, _file_server, _broker)


async def _without_a_leak(reader, packet, descriptors):
    before = os.listdir("/proc/self/fd")
    await reader(packet, descriptors)
    assert os.listdir("/proc/self/fd") == before


def check(data):
    if len(data) > 2:
        trio.run(_without_a_leak, _READERS[data[0] % len(_READERS)], data[2:], data[1] % 4)


WORDS = [struct.pack("=H", kind) for kind in Type]
SEEDS = [
    bytes([reader, descriptors]) + _HEADER.pack(kind, 0, 1, _KEEPER, 2, 0, 0) + b"/a/\xff"
    for reader in range(len(_READERS))
    for descriptors in (0, 2)
    for kind in (Type.DONE, Type.FAILED, Type.DENIED, Type.GIT)
] + [b"\0\1short", b"\2\0" + _HEADER.pack(Type.DENIED, 0, Denied.SYSCALL, _KEEPER, 2, 0, 0)]
