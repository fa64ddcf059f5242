#!/bin/bash
# network_fs.sh SECONDS: mounts a real network file system (MooseFS) at /srv/net on every node of the Slurm bed BED.
# As with NFS, each node caches names, missing names and attributes for SECONDS, and flock is local to a node.
# It all runs inside the bed's namespaces, and ends with the bed.
. "$(dirname "$0")/slurm/settings.sh"
seconds=$1 tools=$TOOLS/debian data=/srv/scratch/moosefs arch=$(uname -m)-linux-gnu

run() {
  on "$1" env "LD_LIBRARY_PATH=$tools/lib/$arch:$tools/usr/lib/$arch" \
    "PATH=$tools/usr/sbin:$tools/usr/bin:/usr/sbin:/usr/bin:/bin" bash -ec "$2" </dev/null
}

run login "
  mkdir -p $data/{master,chunks,chunkserver}
  cd $data
  cp $tools/var/lib/mfs/metadata.mfs.empty master/metadata.mfs
  echo '* / rw,alldirs,maproot=0:0,mintrashtime=0,maxtrashtime=0' >exports.cfg
  echo $data/chunks >disks.cfg
  printf '%s\n' WORKING_{USER,GROUP}=root DATA_PATH=$data/master EXPORTS_FILENAME=$data/exports.cfg NICE_LEVEL=0 >master.cfg
  printf '%s\n' WORKING_{USER,GROUP}=root DATA_PATH=$data/chunkserver HDD_CONF_FILENAME=$data/disks.cfg \
    MASTER_HOST=login NICE_LEVEL=0 >chunkserver.cfg
  mfsmaster -c master.cfg start >log 2>&1
  mfsmaster -c master.cfg test 2>&1 | grep -o '[0-9]*$' >pid
  mfschunkserver -c chunkserver.cfg start >>log 2>&1"

options=allow_other,mfsnice=0,mfsnobsdlocks,mfsnoposixlocks
for cache in attr entry direntry negentry; do options+=,mfs${cache}cacheto=$seconds; done
for node in login n1 n2 n3; do run "$node" "mkdir -p /srv/net; mfsmount /srv/net -H login -o $options >/dev/null 2>&1"; done
run login 'chmod 1777 /srv/net; mfssettrashtime 0 /srv/net >/dev/null; echo ready >/srv/net/.ready'
