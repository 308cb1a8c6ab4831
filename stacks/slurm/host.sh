# host.sh HOME FOLDER SAVE_SECONDS: one node of an allocation. It keeps an sshd there, which admits the cluster's keys.
# The first node also has the order carried out, and sees that the job gets TERM before the time limit.
# shellcheck shell=bash
home=$1 folder=$2 save=$3 rank=$SLURM_PROCID
own=$folder/host-$rank hook=$home/.muster/orders/${folder##*/}.taken/hook
PATH=$PATH:/usr/sbin:/sbin

die() { echo "muster: $SLURMD_NODENAME: $*" && exit 1; }

find_address() {
    {
        getent ahostsv4 "$SLURMD_NODENAME"
        hostname -I
    } 2>/dev/null | while read -r found _; do [[ ! $found || $found == 127.* ]] || echo "$found"; done | head -n 1
}

# sshd drops the environment, so each login goes through this script. Of Slurm's variables it has the job's and the
# node's. Those of this step would mislead the user's own srun.
write_entry() {
    local name
    for name in $(compgen -e); do
        case $name in
        SLURM_* | SRUN_* | SBATCH_* | PMI* | HOME | PATH | PWD | OLDPWD | SHLVL | ENVIRONMENT | _) ;;
        *) printf 'export %s=%q\n' "$name" "${!name}" ;;
        esac
    done
    cat "$folder/variables"
    for name in SLURM_{NODEID,PROCID,CPUS_ON_NODE,GPUS_ON_NODE}; do
        [[ ! ${!name-} ]] || printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf 'export %q\n' SLURM_OVERLAP=1 "HOME=$home" "MUSTER_USER_HOME=$HOME" MUSTER_SHARED_HOME=1 \
        "MUSTER_ALLOCATION=$folder" "MUSTER_BIN=$folder/bin" "MUSTER_BOOT_ID=${folder##*/}-$SLURM_JOB_ID-$rank" \
        "PATH=/usr/local/bin:/usr/bin:/bin:$folder/bin"
    cat <<'END'
cd || exit
(($# == 0)) || exec "$@"
[[ ${SSH_ORIGINAL_COMMAND-} ]] || exec bash -l
exec bash --norc -c "$SSH_ORIGINAL_COMMAND"
END
}

write_sshd_config() {
    local server
    cat <<END
ListenAddress $address
HostKey $folder/host_key
PidFile $own.pid
AuthorizedKeysFile $home/.ssh/authorized_keys
AuthenticationMethods publickey
StrictModes no
PermitUserRC no
PrintMotd no
PrintLastLog no
UseDNS no
LogLevel ERROR
MaxStartups 100
ClientAliveInterval 60
AcceptEnv LC_* LANG
SetEnv HOME=$home
ForceCommand bash --norc $own.entry
END
    for server in /usr/lib{,exec,64}/{openssh/,ssh/,}sftp-server; do
        [[ ! -x $server ]] || { echo "Subsystem sftp $server" && break; }
    done
}

# Returns once it listens. sshd writes its pid only then.
start_sshd() {
    rm -f "$own.pid"
    "$sshd" -D -e -f "$own.sshd_config" -p "$port" &
    daemon=$!
    until [[ -s $own.pid ]]; do
        kill -0 $daemon 2>/dev/null || return
        sleep 0.02
    done
}

run_hook() { bash --norc "$own.entry" bash --norc "$hook" "$@"; }

halt() {
    touch "$folder/halted"
    scancel --batch --signal=USR1 "$SLURM_JOB_ID"
}

start_order() {
    local at hosts=()
    for ((at = 0; at < SLURM_JOB_NUM_NODES; at++)); do
        until ls "$folder" >/dev/null; [[ -e $folder/host-$at ]]; do sleep 0.03; done
        hosts+=("$(<"$folder/host-$at")")
    done
    printf '%s\n' "${hosts[@]}" >"$folder/ready.draft" && mv "$folder/ready.draft" "$folder/ready" &&
        run_hook start "$USER" "$(<"$folder/host_key.pub")" "${hosts[@]}"
}

# Slurm is asked again now and then, since an administrator may change the limit.
watch_time_limit() {
    local start end margin left
    while :; do
        read -r start end < <(SLURM_TIME_FORMAT=%s squeue --noheader --job="$SLURM_JOB_ID" --format='%S %e') ||
            read -r start end <<<"${known-}"
        [[ $end =~ ^[0-9]+$ ]] || { sleep 30 && continue; }
        known="$start $end"
        # By default two minutes, or a quarter of a short limit.
        ((margin = save ? save : (end - start < 480 ? (end - start) / 4 : 120)))
        ((left = end - margin - $(date +%s)))
        ((left > 0)) || break
        sleep $((left < 600 ? left : 600))
    done
    touch "$folder/expired"
    run_hook expire "$margin"
    halt
}

# Slurm's TERM reaches the job's processes too. They are killed as soon as this task ends, so it waits for them.
wind_down() {
    trap '' TERM
    touch "$folder/ending"
    while grep -qsz "^MUSTER_STEP=$home/" /proc/[0-9]*/environ; do sleep 0.5; done
    exit 0
}

trap wind_down TERM
export USER=${USER:-$(id -un)}
sshd=$(command -v sshd) || die "There is no sshd, which muster starts as you to reach the node."
address=$(find_address)
: "${address:=127.0.0.1}"
{ write_entry >"$own.entry" && write_sshd_config >"$own.sshd_config"; } || die "Cannot write in $folder."
run_hook prepare "$rank" || die "muster's agent cannot run here."
# Other jobs share the node, so any port may be taken.
for ((tries = 1; ; tries++)); do
    port=$((20000 + RANDOM % 12000))
    start_sshd && break
    ((tries < 8)) || die "sshd does not start."
done
echo "$address $port" >"$own.draft" && mv "$own.draft" "$own" || exit
if ((rank == 0)); then
    { start_order || halt; } &
    watch_time_limit &
fi
while :; do
    sleep 5 &
    wait $!
    [[ ! -e $folder/ending ]] || wind_down
    kill -0 "$daemon" 2>/dev/null || start_sshd
done
