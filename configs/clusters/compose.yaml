# The two-node Slurm cluster of `docker compose --profile slurm up`, which also defines the connection.
type: slurm
connection: compose
root: /srv/trainflow
scratch: /tmp
