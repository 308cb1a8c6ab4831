# What a machine runs of its order. order_desk.py puts $shared, $version and $members in front of this.
#   hook RANK prepare                                on each host, before it takes logins
#   hook 0 start USER HOST_KEY "ADDRESS PORT"...     once all do. If it fails, the machine is to end
#   hook RANK expire SECONDS                         on each host, when it has that long left. It returns once all is saved
#   hook RANK wake                                   on each host, now and then, in case its agent was killed
# shellcheck shell=bash disable=SC2154
agent=${shared%/*}/${members[$1]}/agent/$version

# Each host gets a copy of the agent, since its Python may not be the one that the visitor found.
prepare() {
    local said
    umask 077
    mkdir -p "$agent.draft" && cp -p "$shared/agent/$version"/*.{py,sh} "$agent.draft" || return
    [[ ! -d $shared/agent/python ]] || ln -sfn "$shared/agent/python" "${agent%/*}/python"
    said=$(bash --norc "$agent.draft/install.sh" "$agent" 2>&1)
    [[ -x $agent/muster-agent ]] || { echo "$said" && return 1; }
    ln -sfn "$shared/agent/$version/__pycache__" "$agent/__pycache__"
}

call() { exec "$agent/muster-agent" -I -S -X utf8 "$agent/start.py" "$@"; }

case $2 in
prepare) prepare ;;
start) call orders.carry_out "${0%/*}" "${@:3}" ;;
wake) exec "$agent/muster-agent" -I -S "$agent/attach.py" </dev/null >/dev/null ;;
expire) call expiry.expire "$3" "${members[@]}" ;;
esac
