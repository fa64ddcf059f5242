#!/bin/bash
# A real Slurm cluster on one machine: a login node and n1 to n3, each in its own namespaces with its own sshd.
# No route leads in or out, and this machine's users, /etc and network are not changed.
#   ssh -F /var/tmp/trainflow-beds/slurm/ssh_config login sinfo
# /srv/shared is shared and /srv/scratch is a node's own. The user `trainer` has a key and bash; `awkward` has a
# password, tcsh, a banner and a start-up file that talks.
. "$(dirname "$0")/settings.sh"
HERE=$BEDS/slurm
VENV=${VENV:-$(cd "$BEDS/../.." && pwd)/.venv}
[ ! -e "$STATE" ] || { echo "$STATE exists: run down.sh first" >&2; exit 1; }

make_users() {
  local home=$STATE/shared/home
  mkdir -p "$home"/{trainer/.ssh,awkward}
  head -c 12 /dev/urandom | base64 >"$STATE/password"
  {
    grep -v '^root:' /etc/passwd
    echo 'root:x:0:0::/root:/bin/bash'
    echo 'trainer:x:4242:4242::/srv/shared/home/trainer:/bin/bash'
    echo 'awkward:x:4243:4242::/srv/shared/home/awkward:/bin/tcsh'
  } >"$STATE/etc/passwd"
  { cat /etc/group; echo 'trainers:x:4242:'; } >"$STATE/etc/group"
  printf '%s:%s:19000:0:99999:7:::\n' root '*' trainer '*' awkward "$(openssl passwd -6 -stdin <"$STATE/password")" \
    >"$STATE/etc/shadow"
  printf 'echo Welcome back\necho -n "no newline here"\n' >"$home/awkward/.cshrc"
  echo 'Authorised use only.' >"$STATE/banner"
  ssh-keygen -qt ed25519 -N '' -f "$STATE/id"
  chown -R 4242:4242 "$home/trainer"
  chown -R 4243:4242 "$home/awkward"
  chmod 1777 "$STATE/shared"
}

make_node() {
  local node=$1 address=${ADDRESS[$1]}
  mkdir -p "$STATE/$node"/{scratch,tmp,spool,root}
  chmod 1777 "$STATE/$node"/{scratch,tmp}
  echo "$address $node" >>"$STATE/etc/hosts"
  ip netns add "$NETWORK-$node"
  ip -n "$NETWORK-switch" link add "v$node" type veth peer name eth0 netns "$NETWORK-$node"
  ip -n "$NETWORK-switch" link set "v$node" master br0 up
  ip -n "$NETWORK-$node" link set eth0 addrgenmode none
  ip -n "$NETWORK-$node" address add "$address/24" dev eth0
  ip -n "$NETWORK-$node" link set eth0 up
  ip -n "$NETWORK-$node" link set lo up
  ssh-keygen -qt ed25519 -N '' -f "$STATE/$node/host_key"
  echo "$node,$address $(cut -d' ' -f1,2 "$STATE/$node/host_key.pub")" >>"$STATE/known_hosts"
  cat >"$STATE/$node/sshd_config" <<END
ListenAddress $address
Port 22
Port 2022
HostKey $STATE/$node/host_key
AuthorizedKeysFile $STATE/id.pub
${KEY_EXCHANGE:+KexAlgorithms $KEY_EXCHANGE}
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
Match User awkward
  PasswordAuthentication yes
  PubkeyAuthentication no
  Banner $STATE/banner
END
  printf 'Host %s\n  HostName %s\n' "$node" "$address" >>"$STATE/ssh_routes"
}

write_ssh_configs() {
  cat >>"$STATE/ssh_routes" <<END
Host *
  ProxyCommand /usr/bin/python3 -IS $STATE/dial.py /run/netns/$NETWORK-client %h %p
  ProxyUseFdpass yes
  UserKnownHostsFile $STATE/known_hosts
END
  cp "$HERE/dial.py" "$STATE/"
  printf 'User trainer\nIdentityFile %s\nIdentitiesOnly yes\nIdentityAgent none\n' "$STATE/id" |
    cat - "$STATE/ssh_routes" >"$STATE/ssh_config"
}

start_accounting() {
  on login mkdir -p /run/mysqld
  local database=(--no-defaults --user=root --datadir="$STATE/database" --innodb-log-file-size=8M)
  on login mariadb-install-db "${database[@]}" --skip-test-db >"$STATE/log/mariadb.log" 2>&1
  on login setsid -f mariadbd "${database[@]}" --socket=/run/mysqld/mysqld.sock --skip-networking \
    --innodb-flush-log-at-trx-commit=0 </dev/null >>"$STATE/log/mariadb.log" 2>&1
  wait_for 60 on login mariadb --no-defaults -e 'select 1'
  (
    umask 077
    printf '%s\n' AuthType=auth/munge DbdHost=login SlurmUser=root StorageType=accounting_storage/mysql \
      StorageHost=localhost StorageUser=root PidFile=/run/slurmdbd.pid "LogFile=$STATE/log/slurmdbd.log" \
      >"$STATE/slurm/slurmdbd.conf"
  )
  printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=login >>"$STATE/slurm/slurm.conf"
  [ -z "${ENFORCE-}" ] || echo "AccountingStorageEnforce=$ENFORCE" >>"$STATE/slurm/slurm.conf"
  on login slurmdbd
  wait_for 60 on login sacctmgr -n list cluster
}

all_idle() { [ "$(on login sinfo -h -p normal -t idle -o %D)" = 3 ]; }

mkdir -p "$STATE"/{etc,slurm,log,controller,munge/run}
echo "$NETWORK" >"$STATE/network"
echo 'nameserver 127.0.0.1' >"$STATE/etc/resolv.conf"
echo '127.0.0.1 localhost' >"$STATE/etc/hosts"
make_users
ip netns add "$NETWORK-switch"
ip -n "$NETWORK-switch" link add br0 type bridge
ip -n "$NETWORK-switch" link set br0 up
for node in "${!ADDRESS[@]}"; do make_node "$node"; done
write_ssh_configs

{ sed "s|@STATE@|$STATE|" "$HERE/slurm.conf"; echo "MinJobAge=${MIN_JOB_AGE:-300}"; } >"$STATE/slurm/slurm.conf"
[ -z "${SPANK-}" ] || echo "required $SPANK runtime_path=/tmp/pyxis" >"$STATE/slurm/plugstack.conf"
for index in 0 1; do mknod "$STATE/gpu$index" c 1 3; done
printf 'Name=dcu Count=4 Flags=CountOnly\nName=gpu File=%s/gpu[0-1]\n' "$STATE" >"$STATE/slurm/gres.conf"

# The nodes see this checkout's environment, so that they can train with its PyTorch.
visible=("$(dirname "$VENV")" "$("$VENV/bin/python" -c 'import sys; print(sys.base_prefix)')")
for node in "${!ADDRESS[@]}"; do
  env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin TRAINFLOW_BEDS="$BASE" BED="$BED" \
    setsid nsenter --net="/run/netns/$NETWORK-$node" unshare --uts --ipc --mount --pid --fork --kill-child --mount-proc \
    bash "$HERE/node.sh" "$node" "${visible[@]}" </dev/null >"$STATE/log/init-$node.log" 2>&1 &
  echo $! >"$STATE/$node/outer.pid"
done
for node in "${!ADDRESS[@]}"; do
  wait_for 30 test -e "$STATE/$node/ready"
  pgrep -P "$(cat "$STATE/$node/outer.pid")" >"$STATE/$node/pid"
done

(umask 077 && head -c 1024 /dev/urandom >"$STATE/munge/key")
on login munged --force --key-file="$STATE/munge/key" --log-file="$STATE/log/munge.log" \
  --pid-file=/run/munged.pid --seed-file="$STATE/munge/seed"
[ "${ACCOUNTING:-0}" = 0 ] || start_accounting
on login slurmctld
for node in n1 n2 n3; do on "$node" env PATH="${SPANK:+${SPANK%/*}/bin:}/usr/sbin:/usr/bin:/sbin:/bin" slurmd; done
wait_for 60 all_idle
echo "Slurm is up: ssh -F $STATE/ssh_config login sinfo"
