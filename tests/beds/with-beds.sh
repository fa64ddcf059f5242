#!/bin/bash
# with-beds.sh COMMAND...: installs and starts both test beds, runs the command, and cleans up.
. "$(dirname "$0")/common.sh"
down() { "$BEDS/slurm/down.sh"; "$BEDS/kubernetes/down.sh"; }
"$BEDS/install.sh"
down
trap down EXIT
"$BEDS/slurm/up.sh"
"$BEDS/kubernetes/up.sh"
"$@"
