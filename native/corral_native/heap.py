"""The daemon's own memory."""

from corral_native._core import lib


def trim() -> None:
    """Hand the pages that malloc holds unused back to the system."""
    lib.heap_trim()
