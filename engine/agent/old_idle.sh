# Idleness, and the timer behind `autostop`. It works in $node/idle, whose `config` sets limit, waits_for, power_off,
# head, peers and patience (a peer's timeout). The head's timer decides for all, and another's only if that is gone.

note_work() {
    : 2>/dev/null >"$node/active"
}

is_working() {
    local kind last
    (($(date +%s) < $(cat "$node/hold" 2>/dev/null || echo 0))) && return
    [[ $1 == none ]] && return 1
    for kind in initialize setup start run; do
        load last "$node/last-$kind" && [[ $(step_status "$last") == running ]] && return
    done
    [[ $(pending_uploads) ]] || { [[ $1 != jobs ]] && compgen -G '/dev/pts/[0-9]*' >/dev/null; }
}

# idle_seconds WAITS_FOR
idle_seconds() {
    local file newest=$node/active
    is_working "$1" && echo 0 && return
    [[ -e $newest ]] || newest=$node/env
    for file in "$node"/steps/*/exit; do
        [[ $1 != none && $file -nt $newest ]] && newest=$file
    done
    echo $(($(date +%s) - $(date -r "$newest" +%s)))
}

# hold_autostop SECONDS: an apply keeps nodes up through the gaps between its steps. A dead client's hold runs out.
hold_autostop() {
    publish "$node/hold" $(($(date +%s) + $1)) && note_work
}

# set_autostop CONFIG: none ends the timer.
set_autostop() {
    [[ $1 ]] || { rm -f "$node/idle/config"; return; }
    local power_off peers
    eval "$1"
    [[ $power_off != sudo* ]] || sudo -n -l poweroff >/dev/null 2>&1 || fail "autostop needs sudo without a password."
    [[ ! $peers ]] || command -v ssh >/dev/null || fail "autostop needs an ssh client, to ask the other nodes."
    mkdir -p "$node/idle" && publish "$node/idle/config" "$1" || exit 1
    publish "$node/idle/agent.sh" "$(declare -f && printf 'node=%q\n"$@"' "$node")" || exit 1
    keep_timer
}

has_timer() {
    supervised "$node/idle" "$(supervisor_of "$node/idle")"
}

keep_timer() {
    [[ -f $node/idle/config ]] && ! has_timer || return 0
    note_work
    (
        set -m
        cd "$node/idle" || exit 1
        bash agent.sh watch_idle </dev/null >log 2>&1 &
    )
}

watch_idle() {
    local claim limit patience waits_for head peers idle
    local -A silent_since=()
    claim="$$ $(boot_id)"
    ln -sfn "$claim" claim
    # shellcheck disable=SC1091
    while sleep 5 && [[ $(readlink claim) == "$claim" ]] && . ./config; do
        idle=$(idle_seconds "$waits_for")
        ! is_working "$waits_for" || note_work
        ((idle >= limit)) || { silent_since=() && continue; }
        if [[ $head && $(ask_peer "$head" answer_idle) == *:watching* ]]; then
            sleep 55
        elif peers_are_idle; then
            for peer in $peers; do ask_peer "$peer" switch_off >/dev/null & done
            wait
            switch_off
        fi
    done
}

# A peer that does not answer may only be overloaded, so it counts as busy for $patience seconds.
peers_are_idle() {
    local peer verdict=0
    for peer in $peers; do
        if [[ $(ask_peer "$peer" answer_idle) =~ muster-idle:([0-9]+) ]]; then
            unset "silent_since[$peer]"
            ((BASH_REMATCH[1] >= limit)) || { silent_since=() && return 1; }
        else
            silent_since[$peer]=${silent_since[$peer]:-$SECONDS}
            ((SECONDS - ${silent_since[$peer]} >= patience)) || verdict=1
        fi
    done
    ((verdict == 0 && $(idle_seconds "$waits_for") >= limit))
}

ask_peer() {
    local folder=${node#"$HOME"/}
    ssh -F "$node/ssh_config" -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15 -n "$1" \
        "bash ~/${folder%/*}/$1/idle/agent.sh $2" 2>/dev/null
}

answer_idle() {
    # shellcheck disable=SC1091
    . "$node/idle/config" && echo "muster-idle:$(idle_seconds "$waits_for")$(has_timer && echo :watching)"
}

switch_off() {
    # shellcheck disable=SC1091
    . "$node/idle/config" && ! is_working "$waits_for" && sync "$node" && eval "$power_off"
}
