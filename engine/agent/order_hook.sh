# What a machine runs of its order. order_desk.py puts $shared, $version and $members in front of this.
#   hook prepare RANK                       on each host, before it takes logins
#   hook start USER HOST_KEY "ADDRESS PORT"...  on the first, once all do. If it fails, the machine is to end
#   hook expire SECONDS                     on the first, that long before the time limit. It returns once all is saved
# shellcheck shell=bash disable=SC2154
agent_of() { agent=${shared%/*}/${members[$1]}/agent/$version; }

if [[ $1 == prepare ]]; then
    # A copy for each host, since its Python may not be the one that the visitor found.
    agent_of "$2"
    umask 077
    mkdir -p "$agent.draft" && cp -p "$shared/agent/$version"/*.{py,sh} "$agent.draft" || exit
    [[ ! -d $shared/agent/python ]] || ln -sfn "$shared/agent/python" "${agent%/*}/python"
    said=$(bash --norc "$agent.draft/install.sh" "$agent" 2>&1)
    [[ -x $agent/muster-agent ]] || { echo "$said" && exit 1; }
    ln -sfn "$shared/agent/$version/__pycache__" "$agent/__pycache__"
    exit 0
fi
agent_of 0
if [[ $1 == start ]]; then set -- orders.carry_out "${0%/*}" "${@:2}"; else set -- expiry.expire "$2" "${members[@]}"; fi
exec "$agent/muster-agent" -I -S -X utf8 "$agent/start.py" "$@"
