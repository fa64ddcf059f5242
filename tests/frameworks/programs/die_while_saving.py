"""die_while_saving.py TEXT BYTES PROGRAM ARGUMENTS...: runs a program, whose first attempt dies while it saves.

Once the program has printed TEXT, the kernel kills it when any file that it writes passes BYTES.
"""

import os
import resource
import runpy
import signal
import sys

_, text, limit, *sys.argv = sys.argv


class Tripwire:
    def write(self, printed):
        if text in printed:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
        return sys.__stdout__.write(printed)

    def __getattr__(self, name):
        return getattr(sys.__stdout__, name)


if os.environ["TRAINFLOW_ATTEMPT"] == "1":
    sys.stdout = Tripwire()
runpy.run_path(sys.argv[0], run_name="__main__")
