"""Runaways that end by themselves, should a limit fail to stop them."""

import json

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
    def found():
        lines = (daemon.state / "audit.jsonl").read_text().split("\n")[:-1]
        wanted = {"session": session.id, "type": type}.items()
        return [record for record in map(json.loads, lines) if wanted <= record.items()]

    return until(found)[-1]
