#!/bin/bash
# on.sh NODE COMMAND...: runs a command as root inside client, login, n1, n2 or n3.
. "$(dirname "$0")/settings.sh"
on "$@"
