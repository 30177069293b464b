"""Many sessions make every kind of call, amid cancels, kills and lost connections.

SOAK_CALLS, SOAK_SESSIONS and SOAK_SEED set its size. A seed fixes what each client chooses, but
not how their calls interleave.
"""

import json
import os
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.census import TIERS, Census
from faults.tools import add_hook, add_mcp_server
from soak.user import TROUBLES, User

CALLS = int(os.environ.get("SOAK_CALLS", 1200))
SESSIONS = int(os.environ.get("SOAK_SESSIONS", 10))
SEED = os.environ.get("SOAK_SEED", "1")
MIB = 1 << 20


def drive(users, calls):
    """Until they have made that many calls in all, or one of them fails."""
    failed = threading.Event()

    def goes_on():
        return not failed.is_set() and sum(user.tally["calls"] for user in users) < calls

    def work(user):
        try:
            user.work(goes_on)
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(len(users)) as pool:
        list(pool.map(work, users))


def check_audit_log(daemon, heard):
    """Also the calls whose client had gone have one outcome, and it is the one that was heard."""
    begun, ended = Counter(), defaultdict(list)
    for file in daemon.state.glob("audit.jsonl*"):
        with file.open() as lines:
            for record in map(json.loads, lines):
                if record["type"] == "call":
                    begun[record["call_id"]] += 1
                elif record["type"] == "outcome":
                    ended[record["call_id"]].append(record["status"])
    assert set(begun.values()) == {1}
    assert not begun.keys() ^ ended.keys()
    assert not {id: statuses for id, statuses in ended.items() if len(statuses) != 1}
    assert not {id: (status, ended[id]) for id, status in heard.items() if ended[id] != [status]}


@pytest.mark.parametrize("tier", TIERS)
def test_soak(start_daemon, tier):
    census = Census(start_daemon, tier)
    daemon, began = census.daemon, time.monotonic()
    add_mcp_server(daemon)
    said = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "additionalContext": "seen"}}
    add_hook(daemon, "PreToolUse", "update_plan", f"echo '{json.dumps(said)}'")
    users = [User(daemon, number, SEED) for number in range(SESSIONS)]
    memory = [daemon.process.memory_info().rss]
    try:
        # The first part loads the modules that are imported on demand, and fills the caches.
        for calls in (CALLS // 3, CALLS):
            drive(users, calls)
            census.assert_at_baseline()
            time.sleep(1.5)  # An idle daemon tidies up after a second.
            census.observer.call("hello")
            memory.append(daemon.process.memory_info().rss)
    finally:
        census.kill_what_is_left()

    tally = sum((user.tally for user in users), Counter())
    heard = {id: status for user in users for id, status in user.outcomes.items()}
    print(f"\n{tier}, seed {SEED}, {time.monotonic() - began:.0f} s: {dict(tally)}")
    print(f"outcomes: {dict(Counter(heard.values()))}")
    print("MiB at the start, warm and at the end:", *(f"{size / MIB:.1f}" for size in memory))
    assert sum(tally[trouble] for trouble in TROUBLES) > CALLS // 100
    check_audit_log(daemon, heard)
    assert not any(users[0].forbidden.iterdir())
    assert memory[2] - memory[1] < 12 * MIB + SESSIONS * MIB // 10
