"""apply_patch and the file tools. The first three rows are plain functions with no I/O.

language, heredoc   patch text, or a shell command that holds some -> operations
matching, edit      a file's bytes and a patch's chunks -> its new bytes
unified, tracker    what a session has patched -> a diff
plan                operations -> the changes that the executor is to apply
call, tools         one call from its text to its result, and the tool itself
file_tools, replace Write and Edit, which become operations
read                Read
program, bundle     apply_patch as a program for scripts, and the one file that holds it
pacing              long work beside the daemon's loop
"""
