"""The docs state every limit, with the value that the code has."""

import pkgutil
import re
from pathlib import Path

import pytest

from corral_daemon.base import limits

DOCS = Path(__file__).parents[2] / "docs/reference"
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}

# By page, and by how a row begins. A bare name is in base/limits.py; others name their module.
ROWS = {
    "limits.md": {
        "A frame": "FRAME_BYTES FRAME_ITEMS",
        "Connections": "CONNECTIONS",
        "Requests in flight": "REQUESTS_IN_FLIGHT REQUEST_BYTES",
        "Unsent bytes": "STREAM_BACKLOG REPLY_BACKLOG",
        "Sessions": "SESSIONS",
        "`linger`": "LINGER_SECONDS",
        "Results kept": "MISSED_RESULTS HELD_OUTPUT_BYTES",
        "Calls in flight": "CALLS_IN_FLIGHT",
        "The output of one": "HELD_OUTPUT_BYTES",
        "Finished calls": "REMEMBERED_CALL_IDS",
        "A `call_id`": "ID_LENGTH",
        "Open steps": "OPEN_STEPS",
        "Environments": "VIEWS",
        "Remembered approvals": "REMEMBERED_APPROVALS",
        "Grants": "PROFILE_PATHS GRANTS",
        "Warm views": "VIEWS IDLE_KEEPERS",
        "The audit log": "AUDIT_BYTES AUDIT_FILES",
        "One audit record": "AUDIT_RECORD_BYTES AUDIT_SHORT_RECORD_BYTES AUDIT_LONG_RECORDS_BYTES",
        "A session's share": "AUDIT_SESSION_BYTES",
        "Under the commit grant": "GIT_FILE_BYTES",
        "Submodules": "GIT_SUBMODULES",
        "Building a sandbox": "SETUP_SECONDS",
        "One operation of a file tool": "FILE_SECONDS",
        "Processes": "PROCESSES PROCESSES_IN_DAEMON",
        "Ending a tree": "GRACE_SECONDS SWEEP_SECONDS",
        "Finishing": "DRAIN_SECONDS",
        "Arguments and variables": "corral_native.cell:MAX_STRINGS",
        "Output in a result": ".handlers.shell.specs:MAX_OUTPUT_TOKENS",
        "Unread text": "corral_native.output:KEEP_BYTES",
        "Raw bytes": "corral_native.output:RING_BYTES corral_native.output:SPILL_BYTES",
        "Such files": "SPILL_FILES SPILL_BYTES",
        "One `process.read`": "READ_BYTES",
        "The input of `process.run`": "RUN_INPUT_BYTES",
        "The output of `process.run`": "RUN_OUTPUT_BYTES",
        "One `file.read`": "FILE_READ_BYTES",
        "One `file.list`": "LISTED_FILES",
        "File calls": "FILE_CALLS",
        "One `process.expect`": "READ_BYTES",
        "A terminal": "SCREEN_ROWS SCREEN_COLS",
        "Answers to terminal queries": "ANSWER_BYTES",
        "A pattern to wait for": "PATTERN_CHARACTERS PATTERN_STEPS",
        "Output searched": "DENIAL_SEARCH_BYTES",
        "A script that is read": "DENIAL_SCRIPT_CHARACTERS",
        "Denials of one command": "OBSERVED_DENIALS TRACED_DENIALS",
        "Links to other hosts": "REMOTE_LINKS",
        "Silence on a link": "REMOTE_SILENCE_SECONDS",
        "What a far side sends": "REMOTE_FRAME_BYTES",
        "Tools in a step": "TOOLS",
        "Nesting of schemas": "NESTING_DEPTH",
        "Checking one call's": "SCHEMA_CHECK_SECONDS",
        "Strings checked": "SCHEMA_STRING_CHARACTERS SCHEMA_BACKTRACKING_CHARACTERS",
        "An image": "IMAGE_BYTES IMAGE_READS",
        "A patch": "PATCH_LINES PATCH_FILES PATCH_FILE_BYTES",
        "Kept for diffs": "TRACKED_FILE_BYTES TRACKED_BYTES TRACKED_VERSIONS MARKS DIFF_BYTES",
        "A session's hooks": "RUNNING_HOOKS",
        "A recorded workspace": "RECORDED_FILES RECORDED_BYTES",
        "A recorded file": "RECORDED_FILE_BYTES",
        "A workspace's history": "HISTORY_DAYS HISTORY_CHANGES",
        "Its checkpoints": "HISTORY_CHECKPOINTS",
        "Its earlier contents": "HISTORY_BYTES",
        "The whole store": "STORE_BYTES",
        "Changes listed": "LISTED_CHANGES",
        "A label": "LABEL_LENGTH",
        "Workspaces watched": "WARM_WORKSPACES WARM_SECONDS",
        "A message from an MCP server": "FRAME_BYTES",
        "An MCP server's list": "MCP_PAGES TOOLS",
        "An MCP result": "MCP_TEXT_TOKENS MCP_RAW_CHARACTERS",
        "Waiting for an MCP server": "MCP_FIRST_LIST_SECONDS EXTENSION_LOAD_SECONDS",
        "An extension's threads": "EXTENSION_THREADS EXTENSION_BACKLOG",
        "Agents beneath": "AGENTS RUNNING_AGENTS AGENT_DEPTH",
        "An agent's unread": "MAILBOX_MESSAGES AGENT_MESSAGE_CHARACTERS",
        "A config, profile": "CONFIG_BYTES",
        "Rules files": "RULES_FILES",
        "Paths that a profile's patterns": "MATCHED_PATHS",
        "Files that were set aside": "SET_ASIDE_DAYS",
        "Paths in a profile": "PROFILE_PATHS PROFILE_EXTENDS_DEPTH",
        "Evaluating a rules file": "RULES_CPU_SECONDS RULES_MEMORY_BYTES",
        "A script that rules": "JUDGED_SCRIPT_CHARACTERS JUDGED_SCRIPT_DEPTH",
    },
    "code-mode.md": {
        "Running scripts": "SCRIPTS",
        "Ended scripts": "SCRIPTS",
        "A script's calls": "SCRIPT_CALLS",
        "One value": "SCRIPT_FRAME_BYTES",
        "The store": "SCRIPT_STORE_BYTES SCRIPT_STORE_KEYS",
        "Images in one result": "SCRIPT_IMAGES IMAGE_BYTES",
        "Different notes": "SCRIPT_NOTES",
    },
    "network.md": {
        "A session's connections": "PROXY_CONNECTIONS",
        "A request's headers": "PROXY_HEADER_BYTES",
        "Time to send them": "PROXY_HANDSHAKE_SECONDS",
        "Lookup and connecting": "PROXY_DIAL_SECONDS",
        "An idle HTTP": "PROXY_KEEP_ALIVE_SECONDS",
        "Unlisted hosts": "PROXY_QUESTIONS",
        "A connection after": "PROXY_LINGER_SECONDS",
    },
}


def value_of(name):
    if ":" not in name:
        return getattr(limits, name)
    return pkgutil.resolve_name(f"corral_daemon{name}" if name[0] == "." else name)


def numbers_in(text):
    found = re.findall(r"(\d[\d,]*(?:\.\d+)?)(?: ([KMG]iB))?", text)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


@pytest.mark.parametrize("page", ROWS)
def test_each_row_has_the_values_of_the_code_in_order(page):
    text = (DOCS / page).read_text().partition("## When something fails")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \|", text)
    for start, names in ROWS[page].items():
        [stated] = [limit for what, limit in rows if what.startswith(start)]
        numbers = iter(numbers_in(stated))
        assert all(value_of(name) in numbers for name in names.split()), (start, stated)


def test_every_limit_has_a_row():
    stated = {name for rows in ROWS.values() for names in rows.values() for name in names.split()}
    assert {name for name in vars(limits) if name.isupper()} - stated == {"KIB", "MIB"}
