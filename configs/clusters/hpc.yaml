# A Slurm cluster. Set `root`, and define the connection: AIRFLOW_CONN_HPC_LOGIN=ssh://me@login.example.org
type: slurm
connection: hpc_login
root: /lustre/me/trainflow
scratch: /tmp
