# host.sh HOME FOLDER SAVE_SECONDS: one node of an allocation. It keeps an sshd there, which admits the cluster's keys.
# It sees that the job gets TERM before the allocation ends. The first node also has the order carried out.
# shellcheck shell=bash
home=$1 folder=$2 save=$3 rank=$SLURM_PROCID
own=$folder/host-$rank hook=$home/.muster/orders/${folder##*/}.taken/hook
boot=${folder##*/}-$SLURM_JOB_ID-$rank
PATH=$PATH:/usr/sbin:/sbin
UNTIL_KILLED=86400 # seconds for a job to save after Slurm's TERM. Slurm's own KILL comes first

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
        SLURM_* | SRUN_* | SBATCH_* | PMI* | HOME | HOSTNAME | PATH | PWD | OLDPWD | SHLVL | ENVIRONMENT | _) ;;
        *) printf 'export %s=%q\n' "$name" "${!name}" ;;
        esac
    done
    cat "$folder/variables"
    for name in SLURM_{NODEID,PROCID,CPUS_ON_NODE,GPUS_ON_NODE}; do
        [[ ! ${!name-} ]] || printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf 'export %q\n' SLURM_OVERLAP=1 "HOME=$home" "MUSTER_USER_HOME=$HOME" MUSTER_SHARED_HOME=1 \
        "MUSTER_ALLOCATION=$folder" "MUSTER_BIN=$folder/bin" "MUSTER_BOOT_ID=$boot" \
        "MUSTER_ENDING=$folder/ending" "PATH=/usr/local/bin:/usr/bin:/bin:$folder/bin"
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

run_hook() { bash --norc "$own.entry" bash --norc "$hook" "$rank" "$@"; }

start_order() {
    local at hosts=()
    for ((at = 0; at < SLURM_JOB_NUM_NODES; at++)); do
        until ls "$folder" >/dev/null; [[ -e $folder/host-$at ]]; do sleep 0.03; done
        hosts+=("$(<"$folder/host-$at")")
    done
    printf '%s\n' "${hosts[@]}" >"$folder/ready.draft" && mv "$folder/ready.draft" "$folder/ready" &&
        run_hook start "$USER" "$(<"$folder/host_key.pub")" "${hosts[@]}"
}

# Keeps the time at which the job is to get TERM in a file. An administrator may change the limit, so it asks again.
watch_time_limit() {
    local start end margin left
    while :; do
        read -r start end < <(SLURM_TIME_FORMAT=%s squeue --noheader --job="$SLURM_JOB_ID" --format='%S %e')
        [[ $end =~ ^[0-9]+$ ]] || { sleep 60 && continue; }
        # By default two minutes, or a quarter of a short limit.
        ((margin = save ? save : (end - start < 480 ? (end - start) / 4 : 120)))
        echo $((end - margin)) "$end" >"$folder/limit.draft" && mv "$folder/limit.draft" "$folder/limit"
        ((left = end - margin - 20 - $(date +%s)))
        ((left > 0)) || return 0
        sleep $((left < 600 ? left : 600))
    done
}

# wind_down MARK SECONDS: has the job save. Slurm may send its TERM only here, and kills the rest once this task ends.
wind_down() {
    trap '' TERM USR1 # which the hook inherits, since another may come
    : >"$folder/$1"
    [[ $1 != ending ]] || export MUSTER_STEPS_HAD_TERM=1
    # A job that ends within a GraceTime is on no record as preempted.
    [[ $1 == ending && $rank == 0 && $(squeue -h -j "$SLURM_JOB_ID" -O PreemptTime) =~ [0-9] ]] && touch "$folder/preempted" &
    run_hook expire "$2"
    # A site that tracks jobs without cgroups would not find those that have left their parent.
    grep -lsxz "MUSTER_BOOT_ID=$boot" /proc/[0-9]*/environ | cut -d / -f 3 | xargs -r kill -KILL 2>/dev/null
    kill "$daemon" 2>/dev/null
    exit 0
}

# Winds down if it is time, and else sets $pause to the seconds until the next look.
look_at_the_time() {
    local due end now
    now=$(date +%s) pause=5
    ls "$folder" >/dev/null # which has NFS look again
    read -r due end 2>/dev/null <"$folder/limit" || due=$((now + pause))
    ((now < due)) || wind_down expired $((end - now))
    [[ ! -e $folder/ending ]] || wind_down ending "$UNTIL_KILLED"
    [[ ! -e $folder/halted ]] || wind_down halted 0
    ((pause = due - now < pause ? due - now : pause))
}

trap 'wind_down ending $UNTIL_KILLED' TERM
trap 'wind_down halted 0' USR1
export USER=${USER:-$(id -un)}
sshd=$(command -v sshd) || die "There is no sshd, which muster starts as you to reach the node."
address=$(find_address)
: "${address:=127.0.0.1}"
{ write_entry >"$own.entry" && write_sshd_config >"$own.sshd_config"; } || die "Cannot write in $folder."
run_hook prepare || die "muster's agent cannot run here."
# Other jobs share the node, so any port may be taken.
for ((tries = 1; ; tries++)); do
    port=$((20000 + RANDOM % 12000))
    start_sshd && break
    ((tries < 8)) || die "sshd does not start."
done
echo "$address $port" >"$own.draft" && mv "$own.draft" "$own" || exit
if ((rank == 0)); then
    { start_order || [[ -e $folder/ending ]] || bash "$folder/halt"; } &
    watch_time_limit &
fi
for ((turn = 1; ; turn++)); do
    if ((turn % 12 == 0)); then run_hook wake & fi
    look_at_the_time
    sleep "$pause" &
    wait $!
    kill -0 "$daemon" 2>/dev/null || start_sshd
done
