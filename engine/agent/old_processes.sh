# Finding and ending all that a step started, and nothing else.

# step_processes FOLDER KNOWN: prints pid:start for each process of the step in FOLDER. A process is the step's
# if it inherited MUSTER_STEP, writes to the step's log, is in KNOWN, or is the child or group mate of one that is.
step_processes() {
    local file stat pid grew=1 lineage=${node%/*}
    local -a fields mine=() parent=() group=() born=() groups=()
    for file in /proc/[0-9]*; do
        stat=''
        read -r -d '' stat 2>/dev/null <"$file/stat"
        # shellcheck disable=SC2206
        fields=(${stat##*) })
        [[ $stat && ${fields[0]} != Z ]] || continue
        pid=${file#/proc/}
        parent[pid]=${fields[1]} group[pid]=${fields[2]} born[pid]=${fields[19]}
        if [[ " $2 " == *" $pid:${born[pid]} "* || $file/fd/1 -ef $1/log || $file/fd/2 -ef $1/log ]]; then
            mine[pid]=1
        fi
    done
    # shellcheck disable=SC2013
    for file in $(grep -lsazxF -e "MUSTER_STEP=$1" -e "MUSTER_CONTAINER=$1" \
        -e "LC_MUSTER_STEP=${lineage##*/}/${1##*/}" /proc/[0-9]*/environ); do
        pid=${file//[!0-9]/}
        [[ ${born[pid]} ]] && mine[pid]=1
    done
    while ((grew)); do
        grew=0
        for pid in "${!born[@]}"; do
            if [[ ${mine[pid]} ]]; then
                # Only a group that the step's own process leads, or led, is the step's.
                if [[ ! ${groups[group[pid]]} && (${mine[group[pid]]} || ! ${born[group[pid]]}) ]]; then
                    ((group[pid])) && groups[group[pid]]=1 grew=1
                fi
            elif [[ ${mine[parent[pid]]} || ${groups[group[pid]]} ]]; then
                mine[pid]=1 grew=1
            fi
        done
    done
    for pid in "${!mine[@]}"; do
        printf '%s ' "$pid:${born[pid]}"
    done
}

# kill_processes FOLDER [GRACE]: TERM, a grace period, then KILL. Returns when all have gone.
kill_processes() {
    kill_inside "$@"
    kill_here "$@"
    kill_inside "$1" 0 # what the step was just starting there
}

kill_here() {
    local found process signal=TERM grace=${2:-10} began=$SECONDS naps=0
    while found=$(step_processes "$1" "$found") && [[ $found ]]; do
        ((SECONDS - began < grace)) || signal=KILL
        ((SECONDS - began < grace + 30)) || fail "These processes outlive SIGKILL: $found"
        if [[ $signal ]]; then
            for process in $found; do
                kill "-$signal" "${process%:*}" 2>/dev/null || sudo -n kill "-$signal" "${process%:*}" 2>/dev/null
            done
        fi
        signal=''
        nap
    done
    return 0
}
