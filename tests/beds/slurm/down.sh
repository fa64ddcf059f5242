#!/bin/bash
# Ends each node's process 1, and with it everything in that node. Nothing is ended by name.
. "$(dirname "$0")/settings.sh"
for node in "${!ADDRESS[@]}"; do
  outer=$(cat "$STATE/$node/outer.pid" 2>/dev/null) || continue
  grep -qaF slurm/node.sh "/proc/$outer/cmdline" 2>/dev/null || continue # The id may have been reused.
  if init=$(pgrep -P "$outer"); then kill -KILL "$init"; fi
  wait_for 10 test ! -e "/proc/$outer/ns/net"
done
for node in "${!ADDRESS[@]}" switch; do
  [ ! -e "/run/netns/$NETWORK-$node" ] || ip netns delete "$NETWORK-$node"
done
rm -rf --one-file-system "$STATE"
