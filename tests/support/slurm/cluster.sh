#!/bin/bash
# cluster.sh TOOLS RUN: runs a Slurm cluster until its own input ends, and then removes all but RUN/log.
# It prints the pid of the cluster's first process once every node is idle. That process's network reaches only the
# login node. Each host has its own network, name, mounts and /tmp, and each node its own processes. /home is shared.
# TOOLS is what build.py has made, and RUN an empty folder. Each link in RUN/opt is a folder of the hosts' /opt.
# It needs root and cgroup v1.
set -euo pipefail
NODES=4
LOGIN=10.201.1.2
CONTROLLERS=(freezer devices)

await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "Gave up on: $*" >&2 && return 1; }
        sleep 0.1
    done
}

enclose() {
    local link
    mkdir -p disk/{etc,work,spool,opt} home
    for link in opt/*; do
        [ ! -d "$link" ] || { mkdir "disk/$link" && mount --bind -o ro "$link" "disk/$link"; }
    done
    mount -t overlay overlay -o "lowerdir=/usr:$tools/debian/usr" /usr
    mount -t overlay overlay -o "lowerdir=/etc:$tools/debian/etc,upperdir=$run/disk/etc,workdir=$run/disk/work" /etc
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -p /run/{munge,sshd,rig,gpus} /etc/slurm
    cp "$0" /run/cluster.sh
    mount --rbind "$run" /run/rig # the hosts hide /tmp, where RUN may be
    mount --bind disk/spool /var/spool
    mount --bind log /var/log
    mount --rbind disk/opt /opt
    mount --bind home /home
    cd /run/rig
    # The hosts' own device, since this machine's may be closed to users.
    mknod -m 666 disk/fuse c 10 229
    mount --bind disk/fuse /dev/fuse
    mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts /dev/pts # as on a real host
    mount --bind /dev/pts/ptmx /dev/ptmx
    # Setuid, as its package would have made it.
    install -m 4755 /usr/bin/fusermount3 /run/fusermount3
    mount --bind /run/fusermount3 /usr/bin/fusermount3
    find /etc/profile.d -mindepth 1 ! -name modules.sh -delete
    [ -e /etc/profile.d/modules.sh ] || ln -s /usr/share/modules/init/profile.sh /etc/profile.d/modules.sh
}

accounts() {
    local user uid=2000 password
    ssh-keygen -qted25519 -N '' -f id
    ssh-keygen -qted25519 -N '' -f host_key
    password=$(openssl passwd -6 second-factor)
    printf '%s\n' 'root:*:0:0::/root:/bin/bash' 'sshd:*:100:65534::/run/sshd:/bin/false' \
        'nobody:*:65534:65534::/:/bin/false' >/etc/passwd
    echo 'root:*:::::::' >/etc/shadow
    for user in alice bob; do
        echo "$user:$password:$((++uid)):$uid::/home/$user:/bin/bash" >>/etc/passwd
        echo "$user:x:$uid:" >>/etc/group
        install -d -m 755 -o $user -g $user /home/$user
        install -d -m 700 -o $user -g $user /home/$user/.ssh
        install -m 600 -o $user -g $user id.pub /home/$user/.ssh/authorized_keys
    done
}

# host NAME ADDRESS: a network namespace on the cluster's bridge.
host() {
    ip netns add "$1"
    ip link add "$1" master fabric up type veth peer eth0 netns "$1"
    printf '%s\n' "address add $2/24 dev eth0" "link set eth0 up" "link set lo up" | ip -n "$1" -batch -
    echo "$2 $1" >>/etc/hosts
}

network() {
    local n
    echo "127.0.0.1 localhost" >/etc/hosts
    sed -i 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf
    ip link set lo up
    ip link add fabric up type bridge
    host login 10.201.0.100
    for n in $(seq $NODES); do host "n$n" "10.201.0.$n"; done
    ip link add outside up type veth peer eth1 netns login
    ip address add 10.201.1.1/24 dev outside
    printf '%s\n' "address add $LOGIN/24 dev eth1" "link set eth1 up" | ip -n login -batch -
}

configure() {
    local n
    # Devices with no driver: opening one fails with ENXIO if the job holds it, and with EPERM if not.
    for n in 0 1; do mknod -m 666 /run/gpus/nvidia$n c 60 $n; done
    echo "Name=gpu Type=nvidia_h100_80gb_hbm3 File=/run/gpus/nvidia[0-1]" >/etc/slurm/gres.conf
    printf '%s\n' CgroupPlugin=cgroup/v1 ConstrainDevices=yes >/etc/slurm/cgroup.conf
    : >/etc/slurm/plugstack.conf
    (umask 077 && head -c 128 /dev/urandom >/run/munge/key)
    cat >/etc/slurm/slurm.conf <<END
ClusterName=rig
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/var/spool/controller
SlurmdSpoolDir=/var/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdLogFile=/var/log/%n.log
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
NodeName=n[1-$NODES] CPUs=8 RealMemory=16000 Gres=gpu:nvidia_h100_80gb_hbm3:2 Features=ib
PartitionName=main Nodes=ALL Default=YES MaxTime=1-0 PriorityTier=2 PreemptMode=OFF
PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=requeue Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE
END
}

# on NAME COMMAND...: runs it with that host's network, name, cgroups and /tmp.
on() {
    local folder own_processes=()
    while read -r _ folder; do
        mkdir -p "$folder/$1"
        echo $BASHPID >"$folder/$1/cgroup.procs"
    done <cgroups
    [ "$1" = login ] || own_processes=(--pid --fork --mount-proc)
    exec nsenter --net="/run/netns/$1" unshare --mount --uts --cgroup "${own_processes[@]}" \
        bash /run/cluster.sh --boot "$@"
}

boot() {
    local name
    hostname "$1"
    mount -t tmpfs tmpfs /tmp
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for name in "${CONTROLLERS[@]}"; do
        mkdir "/sys/fs/cgroup/$name"
        mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name"
    done
    "${@:2}" &
    wait # and so reaps the host's orphans
    exit
}

# The login node's sshd is usual on port 22, forwards nothing on 2202, and also wants a password on 2203.
login_sshd() {
    cat >sshd_config <<END
Port 22
Port 2202
Port 2203
HostKey /run/rig/host_key
PidFile none
KexAlgorithms -sntrup761*
Match LocalPort 2202
    AllowTcpForwarding no
Match LocalPort 2203
    AuthenticationMethods publickey,password
END
    on login /usr/sbin/sshd -De -f /run/rig/sshd_config
}

are_idle() { [ "$(nsenter --net=/run/netns/login sinfo -h -p main -o '%D %t')" = "$NODES idle" ]; }

# Process 1 of the namespaces. When it ends, the kernel ends the rest and drops every mount and link.
init() {
    local n
    tools=$1 run=$2
    cd "$run"
    enclose
    accounts
    network
    configure
    munged --foreground --key-file /run/munge/key --seed-file /run/munge/seed >log/munged 2>&1 &
    await munge -n
    login_sshd >log/sshd 2>&1 &
    on login slurmctld -D >log/slurmctld 2>&1 &
    await nsenter --net=/run/netns/login nc -z 127.0.0.1 6817
    for n in $(seq $NODES); do on "n$n" slurmd -D >/dev/null 2>&1 & done
    await are_idle
    touch ready
    wait
}

start_cluster() {
    local name folder
    # Children of the caller's cgroups, so that the caller's limits still hold.
    for name in "${CONTROLLERS[@]}"; do
        folder=/sys/fs/cgroup/$name$(sed -n "s/^[0-9]*:$name://p" /proc/self/cgroup)/slurm-rig-$$
        mkdir "$folder"
        echo "$name $folder" >>"$run/cgroups"
    done
    env -i PATH=/usr/sbin:/usr/bin setsid setpriv --pdeathsig KILL \
        unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc \
        bash "$(realpath "$0")" --init "$tools" "$run" </dev/null >"$run/log/init" 2>&1 &
    cluster=$!
    until [ -e "$run/ready" ]; do
        kill -0 $cluster 2>/dev/null || { cat "$run/log/init" >&2 && exit 1; }
        sleep 0.1
    done
}

remove_cgroup() {
    [ -d "$1" ] || return 0
    find "$1" -mindepth 2 -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \; # or KILL would not take
    find "$1" -depth -type d -delete
}

end_cluster() {
    local folder
    if [ "${cluster-}" ]; then { kill -KILL "$cluster" && wait "$cluster"; } 2>/dev/null || true; fi
    while read -r _ folder; do await remove_cgroup "$folder"; done <"$run/cgroups"
    rm -rf --one-file-system "${run:?}"/{disk,home}
}

case $1 in
--init) init "${@:2}" ;;
--boot) boot "${@:2}" ;;
esac
if [ "$(id -u)" != 0 ] || [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    echo "This cluster needs root and cgroup v1." >&2
    exit 1
fi
tools=$(realpath "$1") run=$(realpath "$2")
mkdir "$run/log"
touch "$run/cgroups"
trap end_cluster EXIT
start_cluster
pgrep -P "$cluster"
read -r _ || true
