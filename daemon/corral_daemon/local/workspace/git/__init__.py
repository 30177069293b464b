"""The commit grant: commands may commit, and cannot change what the host's git executes.

`folders` finds the git folders and `names` says what may change in them. Commands work in a private
copy (`copies`, `mounts`), which `pair` keeps in step with the host's folder.
"""
