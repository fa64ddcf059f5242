"""A double for a cluster's `python` on a host with 96 cores. It pins nothing, and tells each child in PINNED_TO.

Called as trainflow calls Python: `-I -S -c PROGRAM` or `-I -S ARCHIVE ARGUMENT...`.
"""

import os
import runpy
import subprocess
import sys
import threading

thread = threading.local()
os.sched_getaffinity = lambda pid: set(getattr(thread, "cpus", range(96)))
os.sched_setaffinity = lambda pid, cpus: setattr(thread, "cpus", cpus)


class Popen(subprocess.Popen):
    def __init__(self, *arguments, env=None, **options):
        pinned = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        super().__init__(*arguments, env={**(env or os.environ), "PINNED_TO": pinned}, **options)


subprocess.Popen = Popen
sys.argv = sys.argv[3:]
if sys.argv[0] == "-c":
    exec(sys.argv.pop(1), {"__name__": "__main__"})
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
