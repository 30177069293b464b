"""Runaways that end by themselves, should a limit fail to stop them."""

from harness import until
from sandbox.tools import python

MIB = 1 << 20


def holding(mib, seconds=20):
    return python(f"import time; x = b'a' * ({mib} << 20); time.sleep({seconds})")


def spinning(seconds):
    return python(f"import time\nwhile time.process_time() < {seconds}: pass")


def met(ran):
    return ran["limit"] and ran["limit"]["name"]


def audited(daemon, session, type):
    return until(lambda: daemon.records(session=session.id, type=type))[-1]
