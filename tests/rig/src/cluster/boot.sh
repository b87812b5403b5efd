#!/usr/bin/env bash
# Boots a test machine, with systemd as its first process: boot.sh FOLDER RIG CGROUP HOSTNAME.
# FOLDER is its disk. It gets a root of its own, control groups below CGROUP, and no way to write the host's sysctls.
set -euo pipefail
folder=$1 rig=$2 cgroup=$3 name=$4
hierarchies=$(grep -E '^[^ ]+ /sys/fs/cgroup[^ ]* cgroup2? ' /proc/self/mounts)

if [ $$ != 1 ]; then
    while read -r _ place kind _; do
        mkdir -p "$place/$cgroup"
        if [ "$kind" = cgroup ] && [ -e "$place/cpuset.cpus" ]; then
            cat "$place/cpuset.cpus" >"$place/$cgroup/cpuset.cpus"
            cat "$place/cpuset.mems" >"$place/$cgroup/cpuset.mems"
        fi
        echo $$ >"$place/$cgroup/cgroup.procs"
    done <<<"$hierarchies"
    exec unshare --cgroup --net --mount --pid --uts --ipc --fork --kill-child bash -c "$BASH_EXECUTION_STRING" boot "$@"
fi

cd "$folder"
mkdir -p root work var/lib var/log
mount -t overlay -o "lowerdir=$rig/machine,upperdir=$folder/files,workdir=$folder/work" overlay root
cd root
mount --bind ../var/lib var/lib
mount --bind ../var/log var/log
mkdir -p ".$rig"
mount --bind -o ro "$rig" ".$rig"
mount -t tmpfs tmpfs run

mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty,fuse} dev/
ln -s null dev/kmsg
ln -s pts/ptmx dev/ptmx
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts

mount -t proc proc proc
# A pod with a user namespace may mount proc and sysfs only while one mount of each has nothing over it.
mkdir -p run/bare/proc run/bare/sys
mount -t proc proc run/bare/proc
mount -t sysfs sysfs run/bare/sys
for part in proc/sys/*; do
    [ "$part" = proc/sys/net ] || mount --bind -o ro "$part" "$part"
done
# With protectKernelDefaults the kubelet writes none of these, but refuses to start unless it reads its own values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"run/bare/${setting//\//-}"
    mount --bind "run/bare/${setting//\//-}" "proc/sys/${setting%=*}"
done
# The kubelet tells a reboot by this.
cat /proc/sys/kernel/random/uuid >run/bare/boot_id
mount --bind run/bare/boot_id proc/sys/kernel/random/boot_id

mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t tmpfs tmpfs sys/fs/cgroup
[ ! -e "$folder/only-v2" ] || hierarchies="cgroup /sys/fs/cgroup cgroup2 rw"
while read -r _ place kind options _; do
    mkdir -p ".$place"
    # Only the host's own namespace may set the options of version 2, so they are left out.
    [ "$kind" = cgroup ] || options=rw
    mount -t "$kind" -o "$options" cgroup ".$place"
done <<<"$hierarchies"

hostname "$name"
echo "waiting for the network"
for _ in $(seq 900); do
    [ -n "$(ip route show default)" ] && break
    sleep 0.1
done
pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
exec env -i container=rig setpriv --bounding-set -sys_time,-sys_module,-sys_rawio,-syslog,-sys_boot /lib/systemd/systemd
