"""The SDK's logic, written once, as coroutines that do no I/O themselves.

They await only their `Connection`. Under `corral.aio` it suspends them on an event loop. The
blocking one never suspends, so `corral.blocking` runs each to its end with a single `send`.
"""
