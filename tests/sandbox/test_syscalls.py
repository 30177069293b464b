"""The table of system calls, against libseccomp's."""

import pyseccomp

from corral_daemon.local.sandbox import seccomp_filter, seccomp_rules


def test_each_call_exists_and_has_the_number_that_libseccomp_gives_it():
    for name in (name for group in seccomp_rules.ALLOWED.values() for name in group):
        known = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
        if known == -1:
            assert name in seccomp_rules.NUMBERS
        elif known >= 0:
            assert seccomp_rules.NUMBERS.get(name, known) == known
            assert seccomp_filter.name_of(known) == name
    assert seccomp_filter.name_of(1023) == "syscall_1023"
