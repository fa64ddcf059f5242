#!/bin/bash
# Ends, by id, exactly the processes in the cgroups that up.sh made, then removes those cgroups and the state.
. "$(dirname "$0")/settings.sh"
is_empty() { [ -z "$(find "$1" -name tasks -exec cat {} +)" ]; }

if [ -f "$STATE/cgroups" ]; then
  top=$(grep /pids/ "$STATE/cgroups")
  if [[ $top == */$CGROUP && -d $top ]]; then
    xargs -r kill -KILL <"$top/cgroup.procs" 2>/dev/null || true # Among them is the namespaces' process 1.
    wait_for 60 is_empty "$top"
  fi
  while read -r group; do
    if [[ $group == */$CGROUP && -d $group ]]; then wait_for 20 find "$group" -depth -type d -delete; fi
  done <"$STATE/cgroups"
fi
rm -rf --one-file-system "$STATE"
