"""Patches that are all or nothing, even if the daemon is killed in the middle.

record       the journal on disk, and the folder of originals that are kept for the user
transaction  applies a patch inside the sandbox, noting its progress in the journal
rollback     undoes or finishes a patch from its journal alone
recovery     finds the journals of dead daemons, and says what was done about them
"""
