#!/usr/bin/env bash
# Boots Debian 12's kernel on this machine's files, read-only and with no network, and runs
# checks.sh there. Usage: boot.sh PYTHON [PYTEST ARGUMENTS]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd -P)
checkout=${here%/tests/old_kernel}
python=$(realpath --no-symlinks "$1")
shift
kept=$checkout/build/old-kernel
PATH=$PATH:/usr/sbin:/sbin

fail() { echo "test-old-kernel: $*" >&2; exit 2; }

[ "$(uname -m)" = x86_64 ] || fail "the guest runs this machine's programs, which must be x86_64"
for program in qemu-system-x86_64 busybox cpio depmod mkfs.ext4 bwrap; do
    command -v $program >/dev/null ||
        fail "no $program: apt-get install qemu-system-x86 busybox-static cpio kmod e2fsprogs bubblewrap"
done
busybox=$(command -v busybox)
! ldd "$busybox" >/dev/null 2>&1 || fail "$busybox is not static: apt-get install busybox-static"

mkdir -p "$kept"
run=$(mktemp -d "$kept/run-XXXXXX")
trap 'rm -rf "$run"' EXIT

# The package is unpacked, never installed. Only what mounts the root is kept of it.
if [ ! -d "$kept/kernel" ]; then
    package=${KERNEL_PACKAGE:-$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-6\.1\..*')} ||
        fail "apt offers no Linux 6.1. Use Debian 12, or name a package in KERNEL_PACKAGE"
    (cd "$run" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb package)
    version=$(ls "$run/package/lib/modules")
    depmod --basedir "$run/package" "$version"
    mkdir -p "$run/kernel/modules"
    cp "$run/package/boot/vmlinuz-$version" "$run/kernel/image"
    # The diag modules answer the broker's questions about listeners.
    modprobe --dirname "$run/package" --set-version "$version" --show-depends --all \
        virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 tcp_diag udp_diag unix_diag |
        sed -n 's/^insmod \(.*\.ko\) *$/\1/p' | awk '!seen[$0]++' | nl -nrz -w2 |
        while read -r order module; do cp "$module" "$run/kernel/modules/$order.ko"; done
    mv "$run/kernel" "$kept/kernel"
fi

mkdir "$run/initial"
cp -r "$kept/kernel/modules" "$run/initial"
cp "$busybox" "$run/initial/busybox"
install -m 755 "$here/init.sh" "$run/initial/init"
printf %s "$checkout" >"$run/initial/checkout"
echo "cd ${checkout@Q} && exec bash tests/old_kernel/checks.sh ${python@Q} ${*@Q}" >"$run/initial/job"
(cd "$run/initial" && find . | cpio --quiet --create --format=newc) >"$run/initrd"
truncate --size 2G "$run/disk"
mkfs.ext4 -q "$run/disk"
# Emulated, compiling would take longer than the tests.
"$python" -m compileall -q "$checkout"/{client,daemon,native}

cd "$run"
timeout --foreground "${GUEST_SECONDS:-1800}" qemu-system-x86_64 \
    -accel tcg -smp 1 -m 2G -nodefaults -nic none -display none -no-reboot \
    -kernel "$kept/kernel/image" -initrd initrd -append 'console=ttyS0 quiet panic=-1' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -drive file=disk,format=raw,if=virtio,cache=unsafe \
    -serial stdio -serial file:status </dev/null || fail "the guest did not finish"
status=$(tr -dc 0-9 <status)
exit "${status:-2}"
