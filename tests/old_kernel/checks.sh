#!/usr/bin/env bash
# What runs in the guest. Usage: checks.sh PYTHON [PYTEST ARGUMENTS]
set -u
python=$1
shift
export PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin HOME=/var/tmp/home LANG=C.UTF-8
mkdir $HOME
USER_ID=54321
status=0

# Python and the checkout may lie in folders that are closed to other users.
"$python" -c 'import sys; print(*sys.path, sys.prefix, sep="\n")' | while read -r folder; do
    while [ "${folder:=/}" != / ]; do
        [ ! -d "$folder" ] || [ $((0$(stat -c %a "$folder") & 1)) = 1 ] || chmod o+x "$folder"
        folder=${folder%/*}
    done
done

# As a user who really is not root, which the tests' own hosts only appear to be.
doctor() {
    local home=/var/tmp/$1
    install -d -o $USER_ID -g $USER_ID "$home"
    local corral=(setpriv --reuid=$USER_ID --regid=$USER_ID --clear-groups
        env HOME="$home" CORRAL_SOCKET="$home/run/socket" "$python" -m corral)
    echo "== corral doctor, where the tier should be $1 (${SECONDS}s)"
    "${corral[@]}" doctor | tee "$home.report"
    [ "${PIPESTATUS[0]}" = 0 ] && grep -q "^sandbox: $1," "$home.report" || status=1
    "${corral[@]}" stop || status=1
}

echo "== Linux $(uname -r), cgroup v2 with $(cat /sys/fs/cgroup/cgroup.controllers)"
if [ $# = 0 ]; then
    doctor namespaces
    sysctl -q kernel.unprivileged_userns_clone=0
    doctor brokered
    sysctl -q kernel.unprivileged_userns_clone=1
    # The broker leans on the kernel most, and emulation leaves time for little else.
    set -- tests/sandbox/test_guarantees.py -k brokered
fi

echo "== pytest $* (${SECONDS}s)"
CI=true PYTHONPATH=tests PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -q --color=no --tb=short \
    -p old_kernel.hosts -p pytest_timeout -p pytest_trio.plugin -p no:cacheprovider --timeout 300 "$@" || status=1
echo "== done (${SECONDS}s)"
exit $status
