#!/busybox sh
# The guest's first program. What it writes stays in its memory and on its scratch disk.
set -e
/busybox mkdir -p /bin /host /changes /new
/busybox --install -s /bin
for module in /modules/*.ko; do
    insmod "$module" 2>/dev/null || true # Some are for instructions that the processor lacks.
done

mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 -o nsdelegate cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
for folder in dev/shm run tmp; do mount -t tmpfs scratch /new/$folder; done
mount -t ext4 /new/dev/vda /new/var/tmp
chmod 1777 /new/var/tmp

# The checkout may lie in a folder that was just covered.
checkout=$(cat /checkout)
if [ ! -d "/new$checkout" ]; then
    mkdir -p "/new$checkout"
    mount --bind "/host$checkout" "/new$checkout"
fi
ip link set lo up

# Not chroot, under which no user namespace can be made. The second port carries the status.
cp /busybox /job /new/run
exec switch_root /new /bin/sh -c \
    'bash /run/job </dev/null; echo $? >/dev/ttyS1; /run/busybox poweroff -f'
