#!/bin/bash
# Process 1 of the cluster's namespaces: when it ends, every process, mount and link in them goes.
. "$(dirname "$0")/settings.sh"
[ $$ = 1 ] || { echo "only up.sh starts this" >&2; exit 1; }
export KUBECONFIG=$STATE/inner.conf
cd "$STATE" || exit
seal "$STATE/control"
hostname control
ip link add br0 type bridge
ip address add 10.200.0.1/24 dev br0
ip link set br0 up
touch network-ready

etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380 >logs/etcd.log 2>&1 &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.200.0.1 \
  --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=RBAC \
  --tls-cert-file=admin.crt --tls-private-key-file=admin.key --client-ca-file=ca.crt \
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
  --service-account-issuer=https://kubernetes.default.svc \
  --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
  --kubelet-preferred-address-types=InternalIP >logs/apiserver.log 2>&1 &

for node in "${NODES[@]}"; do
  ip netns add "node$node"
  ip link add "v$node" type veth peer name eth0 netns "node$node"
  ip link set "v$node" master br0 up
  ip route add "10.244.$node.0/24" via "10.200.0.1$node"
  (
    enter_cgroup "node$node"
    exec nsenter --net="/run/netns/node$node" unshare --mount --uts --ipc --cgroup --pid --fork --mount-proc \
      bash "$HERE/node.sh" "$node"
  ) >"logs/node$node.log" 2>&1 &
done

wait_for 120 kubectl get --raw /readyz
kube-controller-manager --kubeconfig=inner.conf --leader-elect=false --secure-port=0 --root-ca-file=ca.crt \
  --service-account-private-key-file=accounts.key --flex-volume-plugin-dir=/run/flex >logs/controller-manager.log 2>&1 &
kube-scheduler --kubeconfig=inner.conf --leader-elect=false --secure-port=0 >logs/scheduler.log 2>&1 &
cat >Corefile <<END
cluster.local:53 in-addr.arpa:53 {
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/inner.conf bed
    pods insecure
  }
}
END
coredns -conf Corefile >logs/coredns.log 2>&1 &
wait
