"""The proxy's bounds. docs/reference/network.md explains them to users."""

CONNECTIONS = 512  # Of one session.
LOOKUPS = 16  # At once, in one session.
QUESTIONS = 1024  # Of one command.
HEAD_BYTES = 64 << 10
SPLICE_THREADS = 8

HANDSHAKE_SECONDS = 10.0
KEEP_ALIVE_SECONDS = 60.0
DIAL_SECONDS = 30.0
# Behind an upstream proxy there may be no name server that answers.
UPSTREAM_LOOKUP_SECONDS = 2.0
# What a command sent just before it ended is still on its way.
LINGER_SECONDS = 10.0
