"""The typed face of the C core. Nothing outside this package imports cffi."""
