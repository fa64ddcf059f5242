# Takes the place of the built-in cluster `local` inside the containers.
type: ssh
connection: trainer
hosts: [trainer]
root: /srv/trainflow
