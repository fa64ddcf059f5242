# shellcheck shell=bash disable=SC2034
# BED names the bed, so that a second one (with ACCOUNTING=1, say) can run beside the first.
. "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
BED=${BED:-slurm}
STATE=$BASE/$BED
NETWORK=tf$(cksum <<<"$STATE" | cut -d' ' -f1)
declare -A ADDRESS=([client]=10.77.0.2 [login]=10.77.0.10 [n1]=10.77.0.11 [n2]=10.77.0.12 [n3]=10.77.0.13)

# on NODE COMMAND...: runs a command as root inside a node.
on() {
  local node=$1
  shift
  nsenter --target "$(cat "$STATE/$node/pid")" --net --uts --ipc --mount --pid \
    env -i -C / HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"
}
