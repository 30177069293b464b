"""The bounds that users can meet. A test compares them with docs/reference/limits.md."""

KIB = 1 << 10
MIB = 1 << 20

FRAME_BYTES = 32 * MIB
FRAME_ITEMS = 1 << 18
CONNECTIONS = 1024
REQUESTS_IN_FLIGHT = 1024
REQUEST_BYTES = 256 * MIB  # Of those together.
# A connection's unsent bytes: past the first, streams pause; past the second, requests do.
STREAM_BACKLOG = 1 * MIB
REPLY_BACKLOG = 16 * MIB

SESSIONS = 1024
LINGER_SECONDS = 86_400
MISSED_RESULTS = 1024
HELD_OUTPUT_BYTES = 128 * MIB  # Of those, and of the results of one dispatch.
CALLS_IN_FLIGHT = 1024
REMEMBERED_CALL_IDS = 1024
OPEN_STEPS = 16
ID_LENGTH = 256
TOOLS = 10_000
IMAGE_BYTES = 20 * MIB
IMAGE_READS = 4
CONFIG_BYTES = 4 * MIB
NESTING_DEPTH = 100  # Far below the depth at which any JSON or MessagePack library gives up.
SCHEMA_CHECK_SECONDS = 0.5
# A longer string is left for the tool itself to judge: with a simple pattern, and with any other.
SCHEMA_STRING_CHARACTERS = 100_000
SCHEMA_BACKTRACKING_CHARACTERS = 1000

RULES_FILES = 1024
RULES_CPU_SECONDS = 2  # To evaluate one file.
RULES_MEMORY_BYTES = 1024 * MIB
JUDGED_SCRIPT_CHARACTERS = 256 * KIB
JUDGED_SCRIPT_DEPTH = 32

PATCH_LINES = 250_000
PATCH_FILES = 4096
PATCH_FILE_BYTES = 256 * MIB  # Of all the files that one patch reads.
# What a session keeps for its diffs.
TRACKED_BYTES = 64 * MIB
TRACKED_FILE_BYTES = 16 * MIB
TRACKED_VERSIONS = 65_536
MARKS = 256
DIFF_BYTES = 16 * MIB

# What undo records of one workspace, and how much of its past it keeps.
RECORDED_FILES = 200_000
RECORDED_BYTES = 2048 * MIB
RECORDED_FILE_BYTES = 32 * MIB
HISTORY_DAYS = 14
HISTORY_CHECKPOINTS = 1000
HISTORY_CHANGES = 1_000_000
HISTORY_BYTES = 1024 * MIB
STORE_BYTES = 10_240 * MIB  # Of all workspaces.
LISTED_CHANGES = 1000
LABEL_LENGTH = 200
WARM_WORKSPACES = 8
WARM_SECONDS = 600

EXTENSION_LOAD_SECONDS = 5.0
EXTENSION_THREADS = 32
EXTENSION_BACKLOG = 1024

# Beneath one root session.
AGENTS = 64
RUNNING_AGENTS = 16
AGENT_DEPTH = 3
MAILBOX_MESSAGES = 64
AGENT_MESSAGE_CHARACTERS = 128 * KIB

SCRIPTS = 16
SCRIPT_CALLS = 32  # In flight, for each script.
SCRIPT_FRAME_BYTES = 32 * MIB
SCRIPT_STORE_BYTES = 16 * MIB
SCRIPT_STORE_KEYS = 4096
# In one result.
SCRIPT_IMAGES = 32
SCRIPT_NOTES = 64

PROCESSES = 64
PROCESSES_IN_DAEMON = 16_384
READ_BYTES = 1 * MIB
SPILL_FILES = 64
SPILL_BYTES = 256 * MIB

SCREEN_ROWS = 500
SCREEN_COLS = 1000
ANSWER_BYTES = 4 * KIB  # Answers to a terminal's queries that the command has not taken.
PATTERN_CHARACTERS = 256
PATTERN_STEPS = 2000

PROXY_CONNECTIONS = 512  # Of one session.
PROXY_QUESTIONS = 1024  # About unlisted hosts, for one command.
PROXY_HEADER_BYTES = 64 * KIB
PROXY_HANDSHAKE_SECONDS = 10.0
PROXY_KEEP_ALIVE_SECONDS = 60.0
PROXY_DIAL_SECONDS = 30.0
PROXY_LINGER_SECONDS = 10.0  # After a command ends, for what it sent last.

REMEMBERED_APPROVALS = 4096
GRANTS = 4096  # In all the places that a session has been.
AUDIT_BYTES = 32 * MIB
AUDIT_FILES = 7
AUDIT_RECORD_BYTES = 64 * KIB
# Of a session and its children: past the first, records are short; past the second, it stops.
AUDIT_LONG_RECORDS_BYTES = 16 * MIB
AUDIT_SESSION_BYTES = 96 * MIB
AUDIT_SHORT_RECORD_BYTES = 4 * KIB

PROFILE_PATHS = 512
MATCHED_PATHS = 4096  # By the patterns of one profile.
SET_ASIDE_DAYS = 90
OBSERVED_DENIALS = 256
TRACED_DENIALS = 10_000
VIEWS = 16
IDLE_KEEPERS = 4

GIT_FILE_BYTES = 512 * MIB  # Of one that the git guard checks.
GIT_SUBMODULES = 2048  # In the writable folders, checked out or not.

SETUP_SECONDS = 10.0
FILE_SECONDS = 30.0
GRACE_SECONDS = 0.5
SWEEP_SECONDS = 10.0
DRAIN_SECONDS = 20.0

# An error is near the end of the output, unless it is the first of many lines.
DENIAL_SEARCH_BYTES = 32 << 10
RUNNING_HOOKS = PROCESSES // 2
MCP_PAGES = 1000
MCP_TEXT_TOKENS = 10_000
MCP_RAW_CHARACTERS = 4 * MIB
MCP_FIRST_LIST_SECONDS = 3
PROFILE_EXTENDS_DEPTH = 16
