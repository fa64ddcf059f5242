# shellcheck shell=bash disable=SC2034
. "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
HERE=$BEDS/kubernetes
STATE=$BASE/kubernetes
NODES=(1 2)
CGROUP=trainflow-bed-$(cksum <<<"$STATE" | cut -d' ' -f1)
CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd) # cgroup v1
export PATH=$TOOLS/kubernetes/bin:$TOOLS/debian/usr/bin:$TOOLS/debian/usr/sbin:$PATH
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/cache

# enter_cgroup NAME [LIST]: moves this shell into a child of its cgroup, so that the parent's limits still apply.
enter_cgroup() {
  local controller parent child
  for controller in "${CONTROLLERS[@]}"; do
    parent=/sys/fs/cgroup/$controller$(awk -F: -v c="$controller" '$2 == c || $2 == "name=" c {print $3}' /proc/self/cgroup)
    child=${parent%/}/$1
    mkdir -p "$child"
    [ -z "${2:-}" ] || echo "$child" >>"$2"
    if [ "$controller" = cpuset ]; then
      cat "$parent/cpuset.cpus" >"$child/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$child/cpuset.mems"
    fi
    # By default, all the processes in a cgroup together get only as much of a busy machine as one outside it.
    [ "$controller" != cpu ] || echo 8192 >"$child/cpu.shares"
    echo 0 >"$child/cgroup.procs"
  done
}

# seal FOLDER: in fresh namespaces, makes this machine's /sys and tunables read-only, and gives /run and /var their own.
seal() {
  local folder controller
  mount -t tmpfs tmpfs /run
  for folder in lib log; do mkdir -p "$1/$folder" && mount --bind "$1/$folder" "/var/$folder"; done
  umount -R /sys
  mount -t sysfs sysfs /sys
  mount -o remount,bind,ro /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  ip link set lo up
  echo 1 >/proc/sys/net/ipv4/ip_forward
}
