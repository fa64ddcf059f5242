"""relay.py PORT_FILE NETWORK_NAMESPACE: listens on loopback, and relays to the API server inside the bed.

While a file named `cut` lies beside PORT_FILE, every connection is dropped.
"""

import asyncio
import contextlib
import ctypes
import os
import socket
import sys
from pathlib import Path

CLONE_NEWNET = 0x40000000

port_file, namespace = Path(sys.argv[1]), sys.argv[2]
cut = port_file.with_name("cut")
listener = socket.create_server(("127.0.0.1", 0))
if ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), CLONE_NEWNET):
    sys.exit("cannot enter the test bed's network")
port_file.write_text(str(listener.getsockname()[1]))


async def pipe(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while (data := await reader.read(1 << 16)) and not cut.exists():
            writer.write(data)
            await writer.drain()


async def relay(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        inner_reader, inner_writer = await asyncio.open_connection("10.200.0.1", 6443)
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))


async def main():
    await (await asyncio.start_server(relay, sock=listener)).serve_forever()


asyncio.run(main())
