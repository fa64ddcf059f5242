"""dial.py NETWORK_NAMESPACE HOST PORT: a ProxyCommand that connects from inside the bed and hands ssh the socket."""

import ctypes
import os
import socket
import sys

CLONE_NEWNET = 0x40000000

namespace, host, port = sys.argv[1:]
if ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), CLONE_NEWNET):
    sys.exit("cannot enter the test bed's network")
try:
    connection = socket.create_connection((host, int(port)), timeout=5)
except OSError as error:
    sys.exit(f"ssh: connect to host {host} port {port}: {error.strerror or error}")
connection.settimeout(None)
socket.send_fds(socket.socket(fileno=1), [b"\0"], [connection.fileno()])
