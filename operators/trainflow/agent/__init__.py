"""The program that runs on the cluster. It needs only the standard library of Python 3.8 or later.

It has two jobs. `serve` answers the controller's requests: it receives datasets, lists and sends files, and runs
scheduler commands. `job` runs one node of a training job. `protocol` defines all that the controller shares with them.

How failures are handled: one node also runs the leader, and every other node stays connected to it. When one rank
fails, the leader stops all ranks, `policy` names the cause, and if enough good nodes are left the leader starts the
next attempt. A node that cannot reach the leader for the length of its lease kills its own ranks, and with spares the
next node then leads. A job does not need the controller, which learns what happened from files that outlive the job.
"""

from zipimport import zipimporter

if not hasattr(zipimporter, "exec_module"):
    # Before Python 3.10, a thread is given a zipped module that another thread has only begun to import.
    zipimporter.create_module = lambda self, spec: None  # type: ignore[method-assign]
    zipimporter.exec_module = lambda self, module: exec(self.get_code(module.__name__), vars(module))  # type: ignore[method-assign]
