# The scripts in this folder are joined, and sent to each shell that muster opens. They define functions and run nothing.
# $node is this host's private folder, which no other host or cluster shares, even in one home.
# Starting a process costs a millisecond or more, so what every apply runs prefers bash's own commands.

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# load VARIABLE FILE: its first line. Fails if that is empty, or there is no such file.
load() {
    printf -v "$1" %s ''
    read -r "${1?}" 2>/dev/null <"$2"
    [[ ${!1} ]]
}

boot_id() {
    local id=${MUSTER_BOOT_ID:-}
    [[ $id ]] || load id /proc/sys/kernel/random/boot_id
    echo "$id"
}

now() {
    local time=${EPOCHREALTIME:-$(date +%s.%N)}
    echo "${time/,/.}"
}

# Polls quickly at first, then twice a second.
nap() {
    naps=$((${naps:-0} + 1))
    case $naps in
    [12]) sleep 0.03 ;;
    [3-9]) sleep 0.1 ;;
    *) sleep 0.5 ;;
    esac
}

# publish FILE TEXT: readers see all of the text or no file.
publish() {
    local draft=$1.$$.$RANDOM
    (umask 077 && printf '%s' "$2" >"$draft" && exec mv -f "$draft" "$1") && return
    rm -f "$draft"
    return 1
}

# serve FOLDER MARK FUNCTION ARG...: one call from muster. Its output lies between two marks, and the status follows
# the second. A NUL every two seconds tells a slow call from a dead connection.
serve() {
    node=$HOME/$1
    cd || exit 1
    local mark=$2
    printf '%s' "$2"
    printf '%s' "$2" >&2
    shift 2
    SECONDS=0
    local is_work=''
    [[ ! $1 =~ ^(sync_|set_buckets|set_container|execute|launch) ]] || { is_work=1 && note_work; }
    (
        trap '' PIPE
        exec </dev/null >/dev/null
        while sleep 2 2>/dev/null && kill -0 $$ 2>/dev/null; do
            [[ ! $is_work ]] || note_work
            printf '\0' >&2 || { declare -F "$1_abandoned" && "$1_abandoned"; exit; }
        done
    ) &
    local heartbeat=$!
    disown
    # No trap prints the second mark, since what a signal cut short is not whole.
    ("$@")
    printf -v mark '%s%03d' "$mark" $?
    # With the client gone, the heartbeat is ending what the command started, or is about to. It must get to finish.
    if [[ $1 =~ ^(execute|install_tools) ]] && ! (printf '\0' >&2); then
        while kill -0 "$heartbeat" 2>/dev/null; do nap; done
        exit 1
    fi
    kill -KILL "$heartbeat" 2>/dev/null
    printf '%s' "$mark" >&2
    printf '%s' "$mark"
}

# in_turn CALL...: each is a function and its arguments, quoted.
in_turn() {
    local call
    for call in "$@"; do eval "$call" || return; done
}

# The first call of every connection, and so the place to put back what a boot has erased.
hello() {
    [[ -d $node/steps ]] || (umask 077 && mkdir -p "$node/steps") || exit 1
    local boot configured synced
    boot=$(boot_id)
    if [[ -f $node/volatile.tar && $(cat "$node/volatile.boot" 2>/dev/null) != "$boot" ]]; then
        tar -xpf "$node/volatile.tar" --skip-old-files -C / && publish "$node/volatile.boot" "$boot" || exit 1
    fi
    wake_container "$boot"
    if [[ -s $node/buckets && $(cat "$node/buckets.boot" 2>/dev/null) != "$boot" ]]; then
        # A bucket that is gone must not lock anyone out. `launch` tries again, and fails if it cannot mount.
        (restore_buckets) >/dev/null 2>&1
        publish "$node/buckets.boot" "$boot"
    fi
    keep_timer
    load configured "$node/configured"
    load synced "$node/synced.id"
    printf '%s\0' "$HOME" "$UID" "${GROUPS[0]}" "$boot" "$configured" "$synced"
    [[ ! -e $node/synced.pending ]] || printf half
    printf '\0'
    [[ ! $1 ]] || mask_old_envs "$@"
    [[ ! -s $node/masks ]] || cat "$node/masks"
}
