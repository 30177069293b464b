"""The terminal emulator: libghostty-vt, as the pinned pyghostty ships it.

Importing pyghostty parses the library's whole header, which takes most of a second. So this loads
the library itself and declares the little that it uses. A test holds the numbers and the layouts
against pyghostty's own.
"""

import ctypes
import enum
import functools
import sys
import weakref
from ctypes import POINTER, Structure, byref, c_bool, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

from corral_daemon.base.errors import Refusal

VERSION = "0.1.3"  # The library's ABI is not stable, so no other release will do.
CELL_PIXELS = 8, 16
_OUT_OF_SPACE = -3


class Option(enum.IntEnum):
    WRITE_PTY = 1
    SIZE = 6
    COLOR_FOREGROUND = 11
    COLOR_BACKGROUND = 12
    KITTY_IMAGE_STORAGE_LIMIT = 15
    APC_MAX_BYTES = 19
    GLYPH_PROTOCOL = 24
    SCROLLBACK_MAX_BYTES = 27
    CLIPBOARD_WRITE_MAX_BYTES = 39


class Data(enum.IntEnum):
    COLS = 1
    ROWS = 2
    CURSOR_X = 3
    CURSOR_Y = 4
    ACTIVE_SCREEN = 6
    SCROLLBACK_ROWS = 15
    MODE = 37


_TYPES: dict[Data, Any] = {Data.ACTIVE_SCREEN: c_int, Data.SCROLLBACK_ROWS: c_size_t}


class SizeReportSize(Structure):
    _fields_ = (
        ("rows", c_uint16),
        ("columns", c_uint16),
        ("cell_width", c_uint32),
        ("cell_height", c_uint32),
    )


class TerminalModeConfig(Structure):
    _fields_ = (("mode", c_uint16), ("value", c_bool))


class FormatterScreenExtra(Structure):
    _fields_ = (("size", c_size_t), ("cursor", c_bool * 6))


class FormatterTerminalExtra(Structure):
    _fields_ = (("size", c_size_t), ("palette", c_bool * 6), ("screen", FormatterScreenExtra))


class FormatterTerminalOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("emit", c_int),
        ("unwrap", c_bool),
        ("trim", c_bool),
        ("extra", FormatterTerminalExtra),
        ("selection", c_void_p),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """A failure is not cached, so an installation takes effect with no restart."""
    import importlib.metadata  # Slow to import, and most daemons never open a terminal.

    try:
        package = importlib.metadata.distribution("pyghostty")
    except ModuleNotFoundError:
        raise _unavailable("is not installed") from None
    if package.version != VERSION:
        raise _unavailable(f"has the version {package.version}")
    try:
        lib = ctypes.PyDLL(str(package.locate_file("pyghostty/_lib/libghostty-vt.so")))
    except OSError as error:
        raise _unavailable(f"cannot be loaded ({error})") from None
    signatures: dict[str, tuple[Any, ...]] = {
        "terminal_new": (c_void_p, c_void_p, c_uint16, c_uint16),
        "terminal_free": (c_void_p,),
        "terminal_set": (c_void_p, c_int, c_void_p),
        "terminal_get": (c_void_p, c_int, c_void_p),
        "terminal_resize": (c_void_p, c_uint16, c_uint16, c_uint32, c_uint32),
        "terminal_vt_write": (c_void_p, ctypes.c_char_p, c_size_t),
        "formatter_terminal_new": (c_void_p, c_void_p, c_void_p, FormatterTerminalOptions),
        "formatter_format_buf": (c_void_p, c_void_p, c_size_t, c_void_p),
        "formatter_free": (c_void_p,),
    }
    for name, arguments in signatures.items():
        getattr(lib, f"ghostty_{name}").argtypes = arguments
    return lib


def _unavailable(problem: str) -> Refusal:
    return Refusal(
        "no_screen",
        f"the screen view needs the package pyghostty, which {problem}. Read the plain output "
        f"instead, or run `{sys.executable} -m pip install pyghostty=={VERSION}` outside the "
        "sandbox (it needs glibc, on x86-64 or arm64) and start the command again",
    )


_replies: list[bytes] = []  # Of the one `feed` that is running.


def _check(result: int) -> None:
    if result:
        raise RuntimeError(f"the terminal emulator failed with code {result}")


def _get(terminal: c_void_p | int, data: Data) -> int:
    value = _TYPES.get(data, c_uint16)()
    _check(library().ghostty_terminal_get(terminal, data, byref(value)))
    return int(value.value)


def _on_reply(terminal: int, userdata: int, data: int, length: int) -> None:
    _replies.append(ctypes.string_at(data, length))


def _on_size_query(terminal: int, userdata: int, size: Any) -> bool:
    size[0] = SizeReportSize(_get(terminal, Data.ROWS), _get(terminal, Data.COLS), *CELL_PIXELS)
    return True


_SETTINGS = {
    Option.WRITE_PTY: ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t)(_on_reply),
    Option.SIZE: ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, POINTER(SizeReportSize))(
        _on_size_query
    ),
    Option.COLOR_FOREGROUND: b"\xff\xff\xff",
    Option.COLOR_BACKGROUND: b"\0\0\0",
    # Only the grid is kept: no history, images, fonts or clipboard for a command to fill.
    Option.SCROLLBACK_MAX_BYTES: byref(c_size_t(0)),
    Option.KITTY_IMAGE_STORAGE_LIMIT: byref(ctypes.c_uint64(0)),
    Option.APC_MAX_BYTES: byref(c_size_t(0)),
    Option.GLYPH_PROTOCOL: byref(c_bool(False)),
    Option.CLIPBOARD_WRITE_MAX_BYTES: byref(c_size_t(0)),
}


class Emulator:
    def __init__(self, rows: int, cols: int) -> None:
        """Raises a Refusal, with the remedy, if the library is missing."""
        self._terminal = c_void_p()
        _check(library().ghostty_terminal_new(None, byref(self._terminal), cols, rows))
        weakref.finalize(self, library().ghostty_terminal_free, self._terminal)
        for option, value in _SETTINGS.items():
            _check(library().ghostty_terminal_set(self._terminal, option, value))
        self._dump_bytes = 8192  # Grows to what the fullest screen so far has needed.

    def feed(self, data: bytes) -> list[bytes]:
        """Returns what a terminal would send back."""
        library().ghostty_terminal_vt_write(self._terminal, data, len(data))
        replies = _replies.copy()
        _replies.clear()
        return replies

    def resize(self, rows: int, cols: int) -> None:
        _check(library().ghostty_terminal_resize(self._terminal, cols, rows, *CELL_PIXELS))

    @property
    def size(self) -> tuple[int, int]:
        return _get(self._terminal, Data.ROWS), _get(self._terminal, Data.COLS)

    @property
    def cursor(self) -> tuple[int, int]:
        """Its row and column, from 0."""
        return _get(self._terminal, Data.CURSOR_Y), _get(self._terminal, Data.CURSOR_X)

    @property
    def alternate(self) -> bool:
        return bool(_get(self._terminal, Data.ACTIVE_SCREEN))

    def mode(self, number: int) -> bool:
        """Whether that DEC private mode is set."""
        config = TerminalModeConfig(number)
        _check(library().ghostty_terminal_get(self._terminal, Data.MODE, byref(config)))
        return bool(config.value)

    def dump(self, *, styled: bool) -> list[str]:
        """The rows, up to the last that has text. They may hold control characters."""
        screen = FormatterScreenExtra(ctypes.sizeof(FormatterScreenExtra))
        extra = FormatterTerminalExtra(ctypes.sizeof(FormatterTerminalExtra), screen=screen)
        size = ctypes.sizeof(FormatterTerminalOptions)
        options = FormatterTerminalOptions(size, emit=styled, extra=extra)
        formatter, length = c_void_p(), c_size_t()
        _check(
            library().ghostty_formatter_terminal_new(
                None, byref(formatter), self._terminal, options
            )
        )
        try:
            while True:
                into = (ctypes.c_char * self._dump_bytes)()
                result = library().ghostty_formatter_format_buf(
                    formatter, into, self._dump_bytes, byref(length)
                )
                if result != _OUT_OF_SPACE:
                    break
                self._dump_bytes = 1 << length.value.bit_length()
        finally:
            library().ghostty_formatter_free(formatter)
        _check(result)
        lines = ctypes.string_at(into, length.value).decode(errors="replace").split("\n")
        # Some ways to clear the screen make history, even where none is to be kept.
        return lines[_get(self._terminal, Data.SCROLLBACK_ROWS) :]
