"""Commands may commit in the real git folder, and cannot change what the user's git executes.

`folders` finds git folders and `protection` makes them read-only. Under the commit grant the broker
changes them for commands (native/src/cell/broker/git), by the table in `names`, and asks `guard`
about their contents, which `checks`, `config` and `index` judge.
"""
