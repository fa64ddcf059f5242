#!/bin/bash
# node.sh trainer|login|compute: runs the daemons of one node. When one stops, so does the container.
set -euo pipefail

start_sshd() {
  mkdir -p /run/sshd
  /usr/sbin/sshd -D -e -f /opt/deploy/sshd_config &
}

start_munge() {
  install -o munge -g munge -m 400 /secrets/root/munge /etc/munge/munge.key
  rm -rf /run/munge
  install -d -o munge -g munge /run/munge
  setpriv --reuid munge --regid munge --clear-groups munged --foreground &
  until munge --no-input >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.1
  done
}

stop_all() {
  jobs -pr | xargs --no-run-if-empty kill
  wait
}
trap stop_all EXIT

case ${1:-} in
  trainer)
    start_sshd
    ;;
  login)
    start_munge
    start_sshd
    slurmctld -D &
    ;;
  compute)
    start_munge
    slurmd -D &
    ;;
  *)
    echo "usage: node.sh trainer|login|compute" >&2
    exit 2
    ;;
esac
wait -n
