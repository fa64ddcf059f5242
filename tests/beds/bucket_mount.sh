#!/bin/bash
# Mounts a folder at /srv/bucket on node n1 of the Slurm bed BED, with rclone, which shows it as it would a bucket.
. "$(dirname "$0")/slurm/settings.sh"
tools=$TOOLS/debian
on n1 mkdir -p /srv/bucket /srv/scratch/bucket /run/bin
on n1 ln -s "$tools/bin/fusermount3" /run/bin/fusermount
on n1 env "PATH=/run/bin:$tools/bin:$tools/usr/bin:/usr/bin:/bin" setsid -f \
  rclone mount /srv/scratch/bucket /srv/bucket --allow-other --umask 0 </dev/null >"$STATE/log/rclone.log" 2>&1
