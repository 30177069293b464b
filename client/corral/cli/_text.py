"""Text for a person's terminal."""

import os


def printable(value: object) -> str:
    """Makes control characters and undecodable bytes visible, so that text stays text."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def complain(message: str) -> None:
    lines = "\n".join(printable(line) for line in message.split("\n"))
    try:
        os.write(2, f"corral: {lines}\n".encode())
    except OSError:
        return  # The exit status is all that is left to say it with.


def quoted(word: str) -> str:
    """One word for a shell, exactly, and with nothing in it that a terminal would act on."""
    import shlex

    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        char
        if char.isprintable() and char not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
        for char in word
    )
    return f"$'{''.join(escaped)}'"
