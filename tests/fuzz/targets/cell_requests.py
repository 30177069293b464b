"""What a cell reads from the daemon. cell_requests.c says what an input is."""

import struct

from corral_native.cell import Type, pack_strings

SOURCES = ["cell/message.c"]
WORDS = [b"\0", b"\xff\xff\xff\x7f", b"PATH=/bin\0"]
_STRINGS = pack_strings(["/", "sh", "-c", "", "PATH=/bin"])
SEEDS = [
    bytes([descriptors]) + struct.pack("=HH5i", Type.SPAWN, in_file, 0, argc, 0, 0, 0) + strings
    for descriptors, in_file in ((0, 0), (3, 0), (7, 1))
    for argc, strings in ((3, _STRINGS), (9, _STRINGS), (1, _STRINGS[:-1]), (0, b""))
] + [b"\1short"]
