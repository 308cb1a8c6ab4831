# How the nodes stop a gang that has lost a rank, with no client attached.
#
# Ranks form a tree. Each publishes a `report` on itself and its children, which its parent waits for over SSH,
# and waits in turn for its parent's `verdict`. Both are "succeeded" or "failed". These run in the step's folder.

# keep_gang DELAY TIMEOUT PARENT CHILD...: a peer is HOST_ID, and the head's PARENT is "-".
# The delay is for a client that follows the job, and gives the verdict on a short one before any peer has logged in.
keep_gang() {
    local patience=$2 parent=$3 child outcome
    sleep "$1"
    [[ ! -e verdict ]] || return
    shift 3
    for child in "$@"; do
        watch_peer "$child" report "report.$child" "$patience" &
    done
    [[ $parent == - ]] || watch_peer "$parent" verdict verdict "$patience" &
    until [[ -e verdict ]]; do
        if [[ ! -e report ]] && settle_subtree "$@"; then
            publish_word report "$outcome"
            [[ $parent != - && $outcome == succeeded ]] || publish_word verdict "$outcome"
        else
            nap
        fi
    done
    [[ $(cat verdict) == succeeded ]] || stop_step "${step##*/}" stopped
    wait
}

# Sets $outcome, and fails while it is still open.
settle_subtree() {
    local child word='' open=''
    outcome=failed
    if [[ -e exit ]]; then
        read -r word _ <./exit
        [[ $word == 0 && ! -e stopped ]] || return 0
    else
        open=1
    fi
    for child in "$@"; do
        word=''
        read -r word 2>/dev/null <"report.$child"
        [[ $word == failed ]] && return 0
        [[ $word ]] || open=1
    done
    outcome=succeeded
    [[ ! $open ]]
}

# watch_peer HOST_ID FILE INTO TIMEOUT. Ending a healthy job is the worst mistake, so a peer counts as lost only
# if it says so, or if it answered once and then took no connection for TIMEOUT seconds.
watch_peer() {
    local answer status silent_since='' met=''
    local agent="${node#"$HOME"/}"
    agent=${agent%/*}/$1/steps/${step##*/}/agent.sh
    until [[ -e verdict ]]; do
        answer=$(ssh -F "$node/ssh_config" -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15 \
            -o ServerAliveCountMax=4 -n "$1" "bash ~/$agent answer_peer $2" 2>&1)
        status=$?
        case $answer in
        *muster-peer:succeeded*) publish_word "$3" succeeded && return ;;
        *muster-peer:failed*) publish_word "$3" failed && return ;;
        *muster-peer:*) met=1 silent_since=$SECONDS ;;
        *"Permission denied"* | *"Host key"*) silent_since='' ;;
        *) if ((status == 255)); then silent_since=${silent_since:-$SECONDS}; else silent_since=''; fi ;;
        esac
        if [[ $met && $silent_since ]] && ((SECONDS - silent_since >= $4)); then
            echo "muster: $1 has not answered for $4 seconds, so the job is stopped." >>log
            publish_word "$3" failed && return
        fi
        nap
        ((naps < 30)) || sleep 4
    done
}

# answer_peer FILE: waits for this rank's report or verdict. A verdict answers for a report that never came.
answer_peer() {
    cd "$step" && [[ -L claim ]] || exit 1
    local supervisor
    supervisor=$(supervisor_of "$step")
    echo muster-peer:waiting
    while [[ ! -e $1 && ! -e verdict ]] && supervised "$step" "$supervisor"; do
        nap
        ((naps % 7200)) || echo # dies of SIGPIPE if the peer has gone
    done
    echo "muster-peer:$(cat "$1" 2>/dev/null || cat verdict 2>/dev/null || echo failed)"
}

# give_verdict ID: a client has seen every rank succeed.
give_verdict() {
    local step=$node/steps/$1
    [[ -e $step/verdict ]] || publish_word "$step/verdict" succeeded
}

gang_verdict() {
    cat "$node/steps/$1/verdict" 2>/dev/null || true
}
