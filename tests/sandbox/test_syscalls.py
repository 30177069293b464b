"""The table of system calls, against libseccomp's."""

import pyseccomp

from corral_daemon.local.sandbox import filter, syscalls


def test_each_call_exists_and_has_the_number_that_libseccomp_gives_it():
    for name in (name for group in syscalls.ALLOWED.values() for name in group):
        known = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
        if known == -1:
            assert name in syscalls.NUMBERS
        elif known >= 0:
            assert syscalls.NUMBERS.get(name, known) == known
            assert filter.name_of(known) == name
    assert filter.name_of(1023) == "syscall_1023"
