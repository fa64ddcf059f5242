# Plain SSH hosts. Set `hosts`, and define the connection: AIRFLOW_CONN_LAB=ssh://me@
type: ssh
connection: lab
hosts: [n1.example.org, n2.example.org]
root: /scratch/trainflow
shared_filesystem: false
