"""What runs on the cluster. Standard library only, Python 3.8 and later, shipped as one zipapp.

It has two faces. `serve` answers Airflow's requests on standard input and output: it receives datasets, lists and
sends files, and runs scheduler commands. `node` runs one node of a job.

The failure model: the first node also runs the leader, and every node holds a lease with it. The earliest rank to
fail is the cause, and the whole group stops. A node that loses the leader or the run directory kills its own ranks.
Airflow holds no lease, and learns everything from files that outlive the job.
"""
