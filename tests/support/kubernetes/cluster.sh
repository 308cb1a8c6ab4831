#!/bin/bash
# cluster.sh TOOLS COMMAND...: runs a command beside a one-node Kubernetes cluster, which ends when the command does.
# The cluster has its own network, mounts, process ids and cgroups, and no route out. The command shares that network,
# and gets an administrator's KUBECONFIG. TOOLS is what build.py has made. It needs root and cgroup v1.
# IMAGES names another folder of images to load, which must hold pause.tar.
set -euo pipefail
NODE=node1
ADDRESS=10.200.0.1
GPUS=4 # only a number on the node: there is no device

await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "Gave up on: $*" >&2 && return 1; }
        sleep 0.2
    done
}

# Prints "NAME FOLDER" for each hierarchy: the cgroup that this process is in.
own_cgroups() {
    local name path
    while IFS=: read -r _ name path; do
        name=${name#name=}
        [ -z "$name" ] || echo "$name /sys/fs/cgroup/$name${path%/}"
    done </proc/self/cgroup
}

enclose() {
    local name setting
    mount -t overlay overlay -o "lowerdir=/usr:$run/tools/debian/usr" /usr
    mount -t tmpfs -o size=12g,mode=755 tmpfs /var/lib # images and volumes: quick to write, and nothing to remove
    mount --bind "$run/log" /var/log
    mount -t tmpfs tmpfs /run
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r name _; do
        mkdir "/sys/fs/cgroup/$name"
        mount -t cgroup -o "${name/#systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$name"
    done <"$run/cgroups"
    hostname $NODE
    # The kubelet would write these for the whole machine. It gets plain files that hold what it wants.
    mount --bind -o ro /proc/sys/vm /proc/sys/vm
    mount --bind -o ro /proc/sys/kernel /proc/sys/kernel
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        name=/run/sysctl-$(basename "${setting%=*}")
        echo "${setting#*=}" >"$name"
        mount --bind "$name" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
    ip link set lo up
    ip link add node type bridge
    ip address add $ADDRESS/24 dev node
    ip link set node up
    ip route add 10.96.0.0/24 dev node
}

credentials() {
    local name token
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=rig -keyout ca.key -out ca.crt \
        -addext keyUsage=critical,keyCertSign
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=system:masters/CN=server \
        -CA ca.crt -CAkey ca.key -keyout server.key -out server.crt -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=IP:127.0.0.1,IP:$ADDRESS,IP:10.96.0.1"
    openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
    for name in admin,admin,system:masters system:node:$NODE,kubelet,system:nodes; do
        token=$(openssl rand -hex 16)
        echo "$token,$name" >>tokens.csv
        cat >"$(cut -d, -f2 <<<"$name").conf" <<END
apiVersion: v1
kind: Config
clusters: [{name: rig, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $run/ca.crt}}]
users: [{name: rig, user: {token: "$token"}}]
contexts: [{name: rig, context: {cluster: rig, user: rig}}]
current-context: rig
END
    done
}

configure() {
    mkdir cni
    cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "muster.test/pause:1"
restrict_oom_score_adj = true  # without CAP_SYS_RESOURCE, no score may be lowered
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$run/cni"}
END
    cat >Corefile <<END
. {
    bind $ADDRESS
    kubernetes cluster.local {
        kubeconfig $run/admin.conf rig
    }
}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $run/ca.crt}}
tlsCertFile: $run/server.crt
tlsPrivateKeyFile: $run/server.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
clusterDNS: [$ADDRESS]
clusterDomain: cluster.local
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100  # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
END
}

start() { "$@" >"$run/log/$1" 2>&1 & }

# Process 1 of the namespaces. When it ends, the kernel ends the rest and drops every mount and link.
init() {
    run=$1
    cd "$run"
    enclose
    credentials
    configure
    export KUBECONFIG=$run/admin.conf
    start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
    start containerd --config containerd.toml
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $ADDRESS --allow-privileged \
        --tls-cert-file server.crt --tls-private-key-file server.key --token-auth-file tokens.csv \
        --client-ca-file ca.crt --authorization-mode Node,RBAC --service-cluster-ip-range 10.96.0.0/24 \
        --service-account-issuer https://muster.test --service-account-key-file accounts.key \
        --service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP \
        --kubelet-client-certificate server.crt --kubelet-client-key server.key
    await test -S /run/containerd/containerd.sock
    (for image in images/*.tar; do ctr -n k8s.io images import "$image"; done) &
    local importing=$!
    await kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 --root-ca-file ca.crt \
        --service-account-private-key-file accounts.key --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
    start kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0
    start kubelet --config kubelet.yaml --kubeconfig kubelet.conf --node-ip $ADDRESS
    start coredns -conf Corefile
    # The zeros keep it from the machine's connection tracking settings.
    start kube-proxy --kubeconfig admin.conf --proxy-mode nftables --cluster-cidr 10.244.0.0/24 --oom-score-adj 0 \
        --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
    await kubectl wait node/$NODE --for condition=Ready --timeout 5s
    kubectl patch node $NODE --subresource status \
        -p "{\"status\": {\"capacity\": {\"nvidia.com/gpu\": $GPUS}, \"allocatable\": {\"nvidia.com/gpu\": $GPUS}}}"
    kubectl label node $NODE nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3
    wait $importing
    await kubectl get serviceaccount default
    await is_untainted
    touch ready
    wait
}

is_untainted() { [ -z "$(kubectl get node $NODE -o 'jsonpath={.spec.taints}')" ]; }

start_cluster() {
    local name folder
    # Children of the caller's cgroups, so that the caller's limits still hold.
    own_cgroups | while read -r name folder; do
        mkdir "$folder/kube-rig-$$"
        echo "$name $folder/kube-rig-$$" >>"$run/cgroups"
        if [ "$name" = cpuset ]; then
            cat "$folder/cpuset.cpus" >"$folder/kube-rig-$$/cpuset.cpus"
            cat "$folder/cpuset.mems" >"$folder/kube-rig-$$/cpuset.mems"
        fi
    done
    (
        while read -r _ folder; do echo $BASHPID >"$folder/cgroup.procs"; done <"$run/cgroups"
        exec env -i PATH="$tools/conda/bin:/usr/sbin:/usr/bin" HOME="$run" GOGC=400 setsid setpriv --pdeathsig KILL \
            unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc \
            bash "$(realpath "$0")" --init "$run"
    ) </dev/null >"$run/log/init" 2>&1 &
    cluster=$!
    until [ -e "$run/ready" ]; do
        kill -0 $cluster 2>/dev/null || { cat "$run/log/init" >&2 && exit 1; }
        sleep 0.1
    done
}

remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -delete; }

end_cluster() {
    local folder
    if [ "${cluster-}" ]; then { kill -KILL "$cluster" && wait "$cluster"; } 2>/dev/null || true; fi
    while read -r _ folder; do await remove_cgroup "$folder"; done <"$run/cgroups"
    rm -r --one-file-system "$run"
}

[ "$1" != --init ] || init "$2"
if [ "$(id -u)" != 0 ] || [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    echo "This cluster needs root and cgroup v1. To test on one of your own, set KUBECONFIG." >&2
    exit 1
fi
tools=$(realpath "$1")
shift
run=$(mktemp -d -t kube-rig-XXXXXX)
mkdir "$run/log"
touch "$run/cgroups"
ln -s "$tools" "$run/tools"
ln -s "$(realpath "${IMAGES:-$tools/images}")" "$run/images"
trap end_cluster EXIT
start_cluster
nsenter --net="/proc/$cluster/ns/net" env --unset={http_proxy,https_proxy,HTTP_PROXY,HTTPS_PROXY} \
    KUBECONFIG="$run/admin.conf" "$@"
