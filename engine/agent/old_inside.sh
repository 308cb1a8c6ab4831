# Running things in the node's container. There, $node is the same path without the home, and holds copies.

has_container() {
    [[ ! ${on_host:-} && -f $node/container/engine ]]
}

# inside FUNCTION ARG...: calls one of these functions in $container, as root if $as_root is set.
# All goes by standard input, so that nothing shows in a process list.
inside() {
    # shellcheck disable=SC2016
    { declare -f && printf 'node=%q\n' "${node#"$HOME"}" && printf '%q ' "$@"; } |
        engine exec --interactive ${as_root:+--user 0 --privileged} "$container" bash -c 'eval "$(cat)"'
}

# Inside. receive_files PATH TEXT ...
receive_files() {
    publish "$node/agent.sh" "$(declare -f)" || exit 1
    while (($#)); do
        mkdir -p "${1%/*}" && publish "$1" "$2"$'\n' || exit 1
        shift 2
    done
}

# send_files FILE...: those, and what every login needs. A peer's sshd learns from LC_MUSTER_INSIDE where to go.
send_files() {
    local file peers
    local -a pairs=()
    for file in "$node/env" "$node/peer_key" "$@"; do
        [[ $file != "$node"/* || ! -f $file ]] || pairs+=("${file#"$HOME"}" "$(<"$file")")
    done
    peers=$(sed 's/^HostKeyAlias \(.*\)/&\nSetEnv LC_MUSTER_INSIDE=\1/' "$node/ssh_config")
    pairs+=("${node#"$HOME"}/ssh_config" "${peers//"${node//%/%%}"/"${node#"$HOME"}"}")
    inside receive_files "${pairs[@]}" 2>/dev/null || { (start_container) && inside receive_files "${pairs[@]}"; }
}

# copy_inside FILE PLACE: for the container's user. A place that the engine binds, like /etc/hosts, is written through.
copy_inside() {
    # shellcheck disable=SC2016,SC2094
    engine exec --interactive --user 0 "$container" bash -c '
        mkdir -p "${0%/*}/" && umask 077 && cat >"$0.muster" || exit
        chmod "$1" "$0.muster" && chown "$(stat -c %u:%g "$2")" "$0.muster" || exit
        mv -f "$0.muster" "$0" 2>/dev/null || { cat "$0.muster" >"$0" && rm "$0.muster"; }
    ' "$2" "$(stat -Lc %a "$1")" "${node#"$HOME"}" <"$1" || fail "Cannot copy $1 into the container."
}

# share_with_scripts FILE...: makes files in $node appear in the $node of the container, if there is one.
share_with_scripts() {
    local container container_home file
    local -a engine_command bound copied
    has_container && load_container || return 0
    for file in "$@"; do [[ ! -f $file ]] || copy_inside "$file" "${file#"$HOME"}"; done
}

# Prints $node as scripts see it.
scripts_node() {
    if has_container; then echo "${node#"$HOME"}"; else echo "$node"; fi
}

# enter_container FUNCTION ARG...: with the caller's input, output and terminal. The files must have been sent.
enter_container() {
    local word
    local -a flags=(--interactive --env "MUSTER_CONTAINER=${node#"$HOME"}/container") words=()
    [[ ! -t 0 ]] || flags+=(--tty --env "TERM=${TERM:-xterm}")
    [[ ! ${MUSTER_STEP:-} ]] || flags+=(--env "MUSTER_STEP=${MUSTER_STEP#"$HOME"}")
    [[ ! ${LC_MUSTER_STEP:-} ]] || flags+=(--env "LC_MUSTER_STEP=$LC_MUSTER_STEP")
    for word in "$@"; do
        if [[ $word == "$node"/* ]]; then words+=("${word#"$HOME"}"); else words+=("$word"); fi
    done
    # shellcheck disable=SC2016
    engine exec "${flags[@]}" "$container" bash -c '. "$0/agent.sh" && node=$0 && "$@"' "${node#"$HOME"}" "${words[@]}"
}

# in_container_login FOLDER ARG...
in_container_login() {
    local container container_home log=''
    local -a engine_command bound copied
    load_container || start_container
    send_files "$1/env" "${@:2}" || return
    if [[ /proc/self/fd/1 -ef $1/log ]]; then
        # $node keeps it private on the host, and the container's user may be anyone.
        log=${1##*/}
        [[ $1/log -ef $node/container/logs/$log ]] || ln -f "$1/log" "$node/container/logs/$log" || return
        chmod 666 "$1/log"
    fi
    enter_container logged_login "$log" "$@"
}

# Inside. logged_login LOG FOLDER ARG...
logged_login() {
    local status
    trap : TERM # stays, to report how the script dealt with it
    if [[ $1 ]]; then
        ln -sf "/.muster-logs/$1" "$2/log" && exec >>"$2/log" 2>&1 || exit 1
    fi
    in_login "${@:2}"
    status=$?
    [[ $1 ]] || rm -rf "$2"
    return "$status"
}

# container_shell [COMMAND]: returns only if there is no way in.
container_shell() {
    local container container_home
    local -a engine_command bound copied
    load_container && send_files || return
    enter_container login_shell "$1"
    exit
}

# The forced command of the peers' key: ssh from a container leads into the peer's, and from a host to the host.
serve_peer() {
    local command=${SSH_ORIGINAL_COMMAND:-}
    if [[ ${LC_MUSTER_INSIDE:-} ]]; then
        node=${node%/*}/${LC_MUSTER_INSIDE##*/} # nodes that share a home share this line too
        ! has_container || container_shell "${command:+cd; $command}" || fail "This node's container does not run."
    fi
    if [[ $command ]]; then exec "${SHELL:-bash}" -c "$command"; else exec "${SHELL:-bash}" -l; fi
}

# kill_inside FOLDER [GRACE]: the engine's client passes no signal on, and this user may not see the processes.
kill_inside() {
    local container container_home said
    local -a engine_command bound copied
    load_container || return 0
    said=$(as_root=1 inside kill_here "${1#"$HOME"}" "${2:-}" 2>&1) || ! container_runs || fail "$said"
}
