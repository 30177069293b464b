"""Which errors count as the host being out of something."""

import errno
import os

from corral_daemon.base.errors import shortage

FULL = os.strerror(errno.ENOSPC)


def test_an_os_error_is_judged_by_its_number_and_not_by_a_files_name():
    assert shortage(OSError(errno.ENOENT, os.strerror(errno.ENOENT), FULL)) is None
    assert shortage(OSError(errno.ENOSPC, "in other words")).message.endswith(FULL)
    # One's text begins with the other's.
    assert shortage(OSError(errno.ENFILE, os.strerror(errno.ENFILE))).message.endswith("in system")


def test_an_import_has_only_its_text():
    assert shortage(ImportError(f"x.so: {os.strerror(errno.EMFILE)}")).code == "exhausted"
    assert shortage(ImportError("x.so: undefined symbol")) is None
