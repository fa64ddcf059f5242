#!/bin/bash
# node.sh NUMBER: process 1 of one node, with containerd and a kubelet. Headless Services need no kube-proxy.
. "$(dirname "$0")/settings.sh"
[ $$ = 1 ] || { echo "only control.sh starts this" >&2; exit 1; }
export KUBECONFIG=$STATE/inner.conf
node=$1 folder=$STATE/node$1 address=10.200.0.1$1
seal "$folder"
cd "$folder" || exit
hostname "node$node"

# The kubelet insists on these machine-wide tunables, so it is shown private files that hold what it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=/run/sysctl.${setting//\//.}
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --bind /dev/null /dev/kmsg
mount --make-rshared / # unshare made it private first, so nothing spreads to this machine.
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add default via 10.200.0.1

mkdir cni
cat >cni/10.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.$node.0/24"}}]}
END
cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true # Root in a sandbox may lack CAP_SYS_RESOURCE.
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$TOOLS/debian/usr/lib/cni"
    conf_dir = "$folder/cni"
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/ca.crt}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /run/flex
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
END

containerd -c containerd.toml >"$STATE/logs/containerd$node.log" 2>&1 &
wait_for 60 test -S /run/containerd/containerd.sock
ctr -n k8s.io images import "$TOOLS/images.tar"
wait_for 120 kubectl get --raw /readyz
kubelet --config=kubelet.yaml --kubeconfig="$KUBECONFIG" --node-ip="$address" >"$STATE/logs/kubelet$node.log" 2>&1 &
wait
