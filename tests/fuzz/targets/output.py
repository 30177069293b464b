"""Cleaning and truncation. output.c says what an input is."""

SOURCES = [
    f"extension/{name}.c" for name in ("clean", "frame", "log", "output", "text", "truncate")
]
WORDS = [b"\x1b" + rest for rest in b"[ ] P (B [m [1;31m [K [2K [G ]0;t \\".split()]
WORDS += [b"\r\n", b"\b", b"\0" * 20, b"\xc2\x9c", b"\xed\xa0\x80", *map(str.encode, "é日😀")]
_TEXTS = [
    b"plain text, long enough for a vector\n" * 6,
    b"\x1b[1;31merror\x1b[m: 10%\r 20%\r\x1b[2Kdone\r\nab\b\b\x1b]0;title\a" * 4,
    ("日本語😀é\r\n" * 12).encode() + b"\xff\xe2\x82" + b"\0" * 40 + b"\xf0\x9f",
]
SEEDS = [
    sizes + text for sizes in (b"\xff" * 7, b"\x10\x20\x08\x0a\x06\x03\x05") for text in _TEXTS
]
