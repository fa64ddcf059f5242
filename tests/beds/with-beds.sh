#!/bin/bash
# with-beds.sh COMMAND...: installs and starts both test beds, runs the command, and cleans up.
. "$(dirname "$0")/common.sh"
shopt -s nullglob
down() {
  for bed in "$BASE"/slurm "$BASE"/slurm-*/; do BED=$(basename "$bed") "$BEDS/slurm/down.sh"; done
  "$BEDS/kubernetes/down.sh"
}
"$BEDS/install.sh"
down
trap down EXIT
"$BEDS/kubernetes/up.sh" &
kubernetes=$!
"$BEDS/slurm/up.sh"
wait $kubernetes
"$@"
