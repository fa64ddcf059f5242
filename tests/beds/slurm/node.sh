#!/bin/bash
# node.sh NAME PATH...: process 1 of one node. It gets its own /tmp, /root and users, and sees each PATH of this machine.
. "$(dirname "$0")/settings.sh"
node=$1
shift
hostname "$node"
for file in passwd group shadow hosts resolv.conf; do mount --bind "$STATE/etc/$file" "/etc/$file"; done
mount --bind "$STATE/slurm" /etc/slurm
for folder in /run /dev/shm /srv; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
chmod 1777 /dev/shm
mkdir -p /run/{sshd,munge} /srv/{shared,scratch}
mount --bind "$STATE/shared" /srv/shared
mount --bind "$STATE/$node/scratch" /srv/scratch
mount --bind "$STATE/munge/run" /run/munge

for path in "$@"; do mkdir -p "/run/kept$path" && mount --bind "$path" "/run/kept$path"; done
mount --bind "$STATE/$node/root" /root
mount --bind "$STATE/$node/tmp" /tmp
for path in "$@"; do mkdir -p "$path" && mount --bind "/run/kept$path" "$path"; done

cd /
[ "$node" = client ] || /usr/sbin/sshd -f "$STATE/$node/sshd_config" -E "$STATE/log/sshd-$node.log"
touch "$STATE/$node/ready"
while :; do
  sleep 3600 &
  wait $! || :
done
