"""apply_patch. The first two rows are plain functions with no I/O.

language, heredoc, unified       patch text in; diffs out
lines, ladder, nearest, edit     a file's bytes and a patch's chunks -> its new bytes
paths, plan                      what a patch would do, read from inside the cell
transaction, rewrite, originals  doing all of that, or none
run, report, tools, specs        one call, its result, and the tool itself
tracker, pacing                  what a session has patched; long work beside the daemon's loop
"""
