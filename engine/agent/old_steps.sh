# Steps that outlive their client. A step is a folder in $node/steps, which holds:
#   claim      a link to "PID BOOT", made once, so that the step starts once
#   log        all that the script printed
#   uploading  empty, once the script has exited 0 by itself and only its uploads are left
#   exit       "CODE TIME", once the script has ended
#   stopped    "WHY TIME", if muster or the gang ended it
#   stopping   a link to "PID BOOT" of the stop that is under way, on a node without flock
#   spare.*    a block each, reserved for these files in case the disk fills

# launch ID SCRIPT ENVIRONMENT GANG UPLOAD_TIMEOUT SECRET...: GANG is the arguments of keep_gang, or empty.
launch() {
    local step=$node/steps/$1 script=$2 environment=$3 gang=$4 upload_timeout=$5 secret spare draft
    [[ -L $step/claim ]] && return
    restore_buckets
    publish "$node/last-${1%%-*}" "$1" || exit 1
    shift 5
    # In one move, since a launch that was given up for dead may still arrive while the step reads these.
    (
        umask 077
        draft=$node/launching.$BASHPID
        mkdir -p "$step" "$draft" && cd "$draft" || exit 1
        trap 'rm -rf "$draft"' EXIT
        for secret in "$@"; do printf '%s\0' "$secret" >>"$node/masks" || exit 1; done
        printf %s "$script" >script && printf %s "$environment" >./env && declare -f >agent.sh || exit 1
        printf 'node=%q step=%q gang=%q upload_timeout=%q\n"$@"' "$node" "$step" "$gang" "$upload_timeout" >>agent.sh &&
            mv -f script env agent.sh "$step" && : >>"$step/log" || exit 1
        # The words of $gang outnumber its children's reports.
        for spare in exit stopped report verdict $gang; do echo >"$step/spare.$spare" || exit 1; done
    ) || exit 1
    # The supervisor closes this pipe once it has tried its claim.
    (
        set -m # a process group of its own, which no hangup reaches
        cd "$step" || exit 1
        bash agent.sh supervise </dev/null 3>&1 >supervisor.log 2>&1 &
    ) | read -r -t 60
    until [[ -L $step/claim ]]; do
        ((SECONDS < 60)) || fail "The step did not start: $(cat "$step/supervisor.log")"
        nap
    done
}

# publish_word FILE TEXT [TEXT_IF_FULL]: as `publish`, in $step, and even on a full disk.
publish_word() {
    local spare draft=$1.$$.$RANDOM
    publish "$1" "$2" 2>/dev/null && return
    for spare in "$step"/spare.*; do
        # In place, which needs no new block. `declare -f` would misprint the shorter 1<>.
        mv "$spare" "$draft" 2>/dev/null && printf '%s' "${3:-$2}" 3<>"$draft" >&3 && mv -f "$draft" "$1" && return
    done
    return 1
}

supervise() {
    ln -s "$$ $(boot_id)" claim 2>/dev/null || return
    exec 3>&-
    set -m
    MUSTER_STEP=$step bash agent.sh run_script </dev/null >>log 2>&1 &
    local script=$!
    set +m
    # shellcheck disable=SC2086
    [[ $gang ]] && keep_gang $gang &
    wait "$script"
    local code=$? ended
    ended=$(now)
    # A shutdown signals the script and this shell together. If it takes this one too, the step is lost, not failed.
    ((code <= 128)) || [[ -e stopped ]] || sleep 1
    publish_word exit "$code $ended" "$code $ended full"
    wait
}

run_script() {
    # Checked in a process that stop_step can already see, so that no stop can fall between the two.
    [[ -e stopped ]] && exit 143
    # This shell leads the process group, so it stays until the script has dealt with a TERM.
    trap : TERM
    local lineage=${node%/*} script
    # ssh passes this on, so that what a launcher starts on other nodes is the run's too. Most sshds accept LC_*.
    [[ ${step##*/} != run-* ]] || export LC_MUSTER_STEP=${lineage##*/}/${step##*/}
    IFS= read -r -d '' script <./script
    [[ ! $script =~ (^|[^[:alnum:]_])(apt|dpkg)([^[:alnum:]_]|$) ]] || await_apt 300
    if [[ $script == $'#muster-items\n'* ]]; then
        eval "$script"
    else
        in_login "$step" "$step/script"
    fi || exit
    [[ -e $step/stopped ]] || : 2>/dev/null >"$step/uploading"
    # A job has not succeeded until what it wrote has reached its bucket.
    await_uploads "$upload_timeout" || exit 75
}

# await_apt SECONDS: a new machine updates itself for a while, and apt-get fails at once on a lock that is held.
await_apt() {
    local inodes deadline=$((SECONDS + $1)) said=''
    inodes=$(stat -c %i /var/lib/dpkg/lock{,-frontend} /var/{lib/apt/lists,cache/apt/archives}/lock 2>/dev/null)
    while [[ $inodes ]] && ((SECONDS < deadline)) && grep -qsE ":(${inodes//$'\n'/|}) " /proc/locks; do
        [[ $said ]] || echo "muster: waiting up to $1 seconds for another apt to end."
        said=1
        sleep 1
    done
}

# run_item ON_HOST COMMAND: the next one's login sees what this one adds to ~/.bashrc.
run_item() {
    publish "$step/item" "$2" && on_host=$1 in_login "$step" "$step/item"
}

# outside FUNCTION ARG...: not in the node's container.
outside() {
    on_host=1 "$@"
}

# pipe SCRIPT: runs where scripts do, with the caller's input.
pipe() {
    local scratch=$node/pipe.$$ status
    mkdir -p "$scratch" && publish "$scratch/script" "$1" && publish "$scratch/env" '' || exit 2
    in_login "$scratch" "$scratch/script"
    status=$?
    rm -rf "$scratch"
    return "$status"
}

if_before_this_boot() {
    supervisor_of "$node/steps/$1" >/dev/null || echo yes
}

# supervisor_of FOLDER: prints the supervisor's pid, unless the node has rebooted since the claim.
supervisor_of() {
    local claim
    claim=$(readlink "$1/claim") && [[ ${claim#* } == "$(boot_id)" ]] && echo "${claim%% *}"
}

# supervised FOLDER PID: whether the supervisor runs. It works in the step's folder, which a reused pid would not.
supervised() {
    [[ $2 && /proc/$2/cwd -ef $1 ]]
}

# step_status ID: absent, running, lost, "exited CODE TIME", or "WHY TIME" for a step that was stopped.
step_status() {
    local step=$node/steps/$1
    if [[ ! -L $step/claim ]]; then
        echo absent
    elif [[ ! -e $step/exit ]] && supervised "$step" "$(supervisor_of "$step")"; then
        echo running
    elif [[ -e $step/stopped ]]; then
        cat "$step/stopped"
    elif [[ -e $step/exit ]]; then
        echo "exited $(<"$step/exit")"
    else
        echo lost
    fi
}

# stop_step ID WHY: also forbids a launch that has not arrived yet.
stop_step() {
    local step=$node/steps/$1
    local is_cause='' # the rank that was lost is why its gang is stopped, and must go on saying so
    [[ $2 != stopped || $(step_status "$1") != lost ]] || is_cause=1
    if [[ ! -L $step/claim ]]; then
        mkdir -p "$step" || exit 1
        ln -s "0 never" "$step/claim" 2>/dev/null
    fi
    [[ $is_cause || -e $step/exit || -e $step/stopped ]] || publish_word "$step/stopped" "$2 $(now)"
    # One stop at a time: a second TERM would end what the script's trap runs to save its work.
    # shellcheck disable=SC2094
    { flock -w 120 9 2>/dev/null || await_first_stop; kill_processes "$step" 9<&-; } 9<"$step"
    [[ ! -L $step/stopping ]] || rm -f "$step/stopping"
    local supervisor naps=0
    [[ -e $step/exit ]] || supervisor=$(supervisor_of "$step")
    while [[ ! -e $step/exit ]] && supervised "$step" "$supervisor" && ((naps < 30)); do nap; done
}

# await_first_stop: stands in for flock, where the node or its file system has none.
await_first_stop() {
    local boot first naps=0
    boot=$(boot_id)
    ln -s "$BASHPID $boot" "$step/stopping" 2>/dev/null && return
    while first=$(readlink "$step/stopping") && [[ ${first#* } == "$boot" ]] && kill -0 "${first%% *}" 2>/dev/null; do
        ((naps < 240)) || break
        nap
    done
    ln -sfn "$BASHPID $boot" "$step/stopping" 2>/dev/null
}

# finish_uploaded ID: call once no upload is pending. A step that was stopped while it waited for that has succeeded.
finish_uploaded() {
    local step=$node/steps/$1
    [[ -e $step/uploading && -e $step/stopped ]] || return 0
    publish_word "$step/exit" "0 $(now)" && rm -f "$step/stopped"
}

stop_unfinished() {
    [[ -e $node/steps/$1/exit ]] || stop_step "$1" cancelled
}

# make_way KEEP...: ends the last run with all that it left behind, and a setup that is still going.
make_way() {
    local last kind
    if load last "$node/last-run" && [[ " $* " != *" $last "* ]]; then
        stop_step "$last" cancelled
    fi
    for kind in initialize setup; do
        if load last "$node/last-$kind" && [[ " $* " != *" $last "* ]]; then
            stop_unfinished "$last"
        fi
    done
}

# end_last_start KEEP: ends the daemons that a service's last start left.
end_last_start() {
    local last
    load last "$node/last-start" && [[ $last != "$1" ]] || return 0
    stop_step "$last" cancelled
}

# Renames a step that was cut short, so that its id can be launched again.
forget_step() {
    [[ $(step_status "$1") =~ ^(lost|cancelled) ]] || return 0
    kill_processes "$node/steps/$1"
    mv "$node/steps/$1" "$node/steps/$1.lost.$(date +%s).$$"
}

log_size() {
    wc -c 2>/dev/null <"$node/steps/$1/log" || echo 0
}

# follow ID OFFSET WAIT: the log from byte OFFSET; to the step's end if WAIT is set. The status goes to stderr.
follow() {
    local step=$node/steps/$1 supervisor
    if [[ -e $step/log ]]; then
        [[ -e $step/exit ]] || supervisor=$(supervisor_of "$step")
        {
            tail -c "+$(($2 + 1))" || exit 1
            while [[ $3 && ! -e $step/exit ]] && supervised "$step" "$supervisor" && kill -0 $$; do
                nap
                [[ -e $step/exit ]] || cat || exit 1
            done
            [[ ! $3 ]] || cat
        } <"$step/log"
    fi
    step_status "$1" >&2
}

follow_abandoned() {
    kill $$
}
