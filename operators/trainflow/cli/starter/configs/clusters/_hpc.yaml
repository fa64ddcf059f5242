# To train on Slurm: rename this file to hpc.yaml, set `root`, and then
#   export AIRFLOW_CONN_HPC_LOGIN=ssh://me@login.example.org
#   trainflow doctor hpc && trainflow run example --cluster hpc
type: slurm
connection: hpc_login
root: /scratch/me/trainflow
