# shellcheck shell=bash disable=SC2034
# Shared by the test beds' scripts. Tools and state live outside the checkout, where the beds' users can reach them.
set -euo pipefail
BEDS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
BASE=${TRAINFLOW_BEDS:-/var/tmp/trainflow-beds}
TOOLS=$BASE/tools

# wait_for SECONDS COMMAND...
wait_for() {
  local end=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "timed out: $*" >&2; return 1; }
    sleep 0.1
  done
}
