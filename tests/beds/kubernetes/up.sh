#!/bin/bash
# A real two-node Kubernetes in private namespaces, with no route out. Its API is relayed to loopback.
#   kubectl --kubeconfig /var/tmp/trainflow-beds/kubernetes/admin.conf get nodes
. "$(dirname "$0")/settings.sh"
[ ! -e "$STATE" ] || { echo "$STATE exists: run down.sh first" >&2; exit 1; }
mkdir -p "$STATE"/{logs,volumes}
chmod 700 "$STATE"
cd "$STATE" || exit

key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7)
openssl req -x509 "${key[@]}" -subj /CN=test-ca -keyout ca.key -out ca.crt 2>/dev/null
openssl req -x509 "${key[@]}" -CA ca.crt -CAkey ca.key -subj /O=system:masters/CN=admin -keyout admin.key -out admin.crt \
  -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
  -addext subjectAltName=IP:127.0.0.1,IP:10.200.0.1,IP:10.96.0.1,DNS:kubernetes.default.svc 2>/dev/null
openssl genrsa -out accounts.key 2048 2>/dev/null

kubeconfig() {
  cat <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "bed",
 "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed"}}],
 "clusters": [{"name": "bed", "cluster": {"server": "https://$1", "certificate-authority": "$STATE/ca.crt"}}],
 "users": [{"name": "bed", "user": {"client-certificate": "$STATE/admin.crt", "client-key": "$STATE/admin.key"}}]}
END
}

kubeconfig 10.200.0.1:6443 >inner.conf
(
  enter_cgroup "$CGROUP" "$STATE/cgroups"
  exec setsid unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc bash "$HERE/control.sh"
) </dev/null >logs/control.log 2>&1 &
echo $! >pid
wait_for 20 test -e network-ready
setsid "$HERE/relay.sh" "$STATE/port" </dev/null >logs/relay.log 2>&1 &
wait_for 20 test -s port
kubeconfig "127.0.0.1:$(<port)" >admin.conf

untainted() { [ -z "$(kubectl get nodes -o 'jsonpath={..taints}')" ]; }
wait_for 120 kubectl get serviceaccount default
for node in "${NODES[@]}"; do
  wait_for 120 kubectl wait --timeout=0 --for=condition=Ready "node/node$node"
  # Each node claims four GPUs, which is all that the scheduler needs to know of them.
  kubectl patch node "node$node" --subresource=status --type=merge -p '{"status": {"capacity": {"nvidia.com/gpu": "4"}}}' >/dev/null
done
wait_for 120 untainted
echo "Kubernetes is up: kubectl --kubeconfig $KUBECONFIG get nodes"
