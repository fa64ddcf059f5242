#!/bin/bash
# relay.sh PORT_FILE: becomes relay.py, inside the bed's cgroups, so that down.sh ends it.
. "$(dirname "$0")/settings.sh"
while read -r group; do echo 0 >"$group/cgroup.procs"; done <"$STATE/cgroups"
exec /usr/bin/python3 "$HERE/relay.py" "$1" "/proc/$(<"$STATE/pid")/ns/net"
