# What a login and a script find on the node.

has_own_lines() {
    local tag="muster ${node//[!A-Za-z0-9-]/_}" text=''
    read -r -d '' text 2>/dev/null <"$1"
    [[ $text$'\n' == *"# begin $tag"$'\n'"$2"$'\n'"# end $tag"$'\n'* ]]
}

# own_lines FILE [LINES]: makes LINES this node's part of a user's file, and keeps the rest, its mode and any link.
own_lines() {
    local tag="muster ${node//[!A-Za-z0-9-]/_}" wanted='' file=$1 draft
    [[ ! $2 ]] || wanted="# begin $tag"$'\n'"$2"$'\n'"# end $tag"$'\n'
    if [[ $wanted ]]; then
        ! has_own_lines "$file" "$2" || return 0
    else
        grep -qsxF "# begin $tag" "$file" || return 0
    fi
    [[ ! -L $file ]] || file=$(readlink -f "$file")
    draft=$file.$$.$RANDOM
    {
        [[ -e $file ]] || publish "$file" ''
        publish "$draft" "$wanted" && sed "/^# begin $tag\$/,/^# end $tag\$/d" "$file" >>"$draft" &&
            { chmod --reference="$file" "$draft" 2>/dev/null; mv -f "$draft" "$file"; }
    } || { rm -f "$draft"; fail "Cannot change $1."; }
}

# configure ID ENVIRONMENT PEER_KEY PEER_CONFIG AUTOSTOP
configure() {
    rm -f "$node/configured"
    publish "$node/env" "$2" && publish "$node/peer_key" "$3" && publish "$node/ssh_config" "$4" || exit 1
    publish "$node/agent.sh" "$(declare -f)" && set_autostop "$5" && publish "$node/configured" "$1"
}

# admit AUTHORIZED_KEYS
admit() {
    [[ -d .ssh ]] || (umask 077 && mkdir -p .ssh) || exit 1
    local include="Include \"$node/ssh_config\""
    has_own_lines .ssh/authorized_keys "$1" || with_home_lock own_lines .ssh/authorized_keys "$1" || exit 1
    has_own_lines .ssh/config "$include" || with_home_lock own_lines .ssh/config "$include"
}

raise_file_limit() {
    ulimit -Sn 1048576 2>/dev/null || ulimit -Sn "$(ulimit -Hn)" 2>/dev/null || true
}

# write_login FILE: a script that makes any bash look like a person's login. Most .bashrc files return at once
# unless the shell is interactive, so an interactive one reads them and writes down the result.
# An image's PATH is kept, which Debian's /etc/profile would drop.
write_login() {
    (umask 077 && echo 'shopt -s extglob' >"$1") || return
    # shellcheck disable=SC2016
    bash --norc -i -c '
        unset HISTFILE
        muster_path=$PATH muster_node=$1
        set --
        [[ -r /etc/profile ]] && . /etc/profile
        [[ ! $MUSTER_CONTAINER || $PATH == *"$muster_path"* ]] || PATH=$muster_path:$PATH
        for muster_hook in "$muster_node"/tools/*.hook; do [[ -r $muster_hook ]] && . "$muster_hook"; done
        for muster_profile in ~/.bash_profile ~/.bash_login ~/.profile /dev/null; do
            [[ -r $muster_profile ]] && break
        done
        . "$muster_profile"
        [[ $(<"$muster_profile") == *bashrc* ]] || . ~/.bashrc
        { export -p; declare -f; alias -p; umask -p; } >>"$0"
    ' "$1" "$node" </dev/null >/dev/null 2>&1
    echo 'shopt -u extglob; shopt -s expand_aliases' >>"$1"
}

login_snapshot() {
    local file=$node/login.$BASHPID.$RANDOM
    write_login "$file" && cat "$file"
    rm -f "$file"
}

# in_login FOLDER ARG...: runs bash with the login, the cluster's variables and FOLDER/env in place.
in_login() {
    ! has_container || { in_container_login "$@"; return; }
    local folder=$1
    shift
    raise_file_limit
    # Without all of it the script would run in the wrong folder, and with no variables.
    write_login "$folder/prelude" && printf 'unset BASH_ENV; . %q; . %q' "$node/env" "$folder/env" >>"$folder/prelude" ||
        return
    BASH_ENV=$folder/prelude bash "$@"
}

# execute SCRIPT ENVIRONMENT: runs in the foreground, and no longer than its client.
execute() {
    local scratch=$node/execute.$$ status
    mkdir -p "$scratch" && publish "$scratch/script" "$1" && publish "$scratch/env" "$2" || exit 1
    MUSTER_STEP=$scratch in_login "$scratch" "$scratch/script" </dev/null
    status=$?
    rm -rf "$scratch"
    return "$status"
}

# attempt SCRIPT SECONDS: prints the end of the output. It goes through a file, which no daemon can hold open for us.
attempt() {
    local output=$node/attempt.$$ deadline=$((SECONDS + $2)) status without_noise=''
    : >"$output" || exit 1
    (
        while [[ -e $output ]] && ((SECONDS <= deadline)); do nap; done
        [[ ! -e $output ]] || kill_processes "$node/execute.$$" 0
    ) </dev/null >/dev/null 2>&1 &
    execute "$1" '' >"$output" 2>&1
    status=$?
    # Bash's word on our own kill would take the place of what an earlier try said.
    ((SECONDS <= deadline)) || without_noise='/: line [0-9]*: *[0-9]* Killed /d'
    tail -c 65536 "$output" | sed "$without_noise" | tail -n 20
    rm -f "$output"
    return "$status"
}

execute_abandoned() {
    kill_processes "$node/execute.$$"
    rm -rf "$node/execute.$$"
}

# login_shell [COMMAND]: for `muster ssh`, with the caller's terminal and input.
login_shell() {
    if has_container && ! container_shell "$1"; then
        [[ ! $1 && -t 0 ]] || fail "Cannot enter this node's container."
        echo "Cannot enter this node's container, so this shell is on the host." >&2
    fi
    raise_file_limit
    local prelude
    prelude="$(login_snapshot)"$'\n'"$(printf '. %q' "$node/env")"
    if [[ $1 || ! -t 0 ]]; then
        eval "$prelude"
        eval "${1:-exec bash}"
    else
        exec bash --rcfile <(echo "$prelude" && echo '. ~/.bashrc' && printf '. %q\n' "$node/env")
    fi
}

# mask_old_envs NAME...: release 0.1.0 left these credentials among the envs, where no mask knows of them.
# shellcheck disable=SC1091
mask_old_envs() (
    [[ ! -e $node/old.env ]] && grep -qsE "^export ($(IFS='|' && echo "$*"))=" "$node/env" || exit 0
    umask 077
    for name; do
        (. "$node/env" && value=${!name} && ((${#value} >= 7)) && printf '%s\0' "$value")
    done >>"$node/masks"
    cp "$node/env" "$node/old.env"
)

# last_secrets NAME...: the values that the last run or start was given.
# shellcheck disable=SC1090,SC1091
last_secrets() {
    local kind last name
    unset "$@"
    [[ ! -e $node/old.env ]] || . "$node/old.env"
    for kind in start run; do
        ! load last "$node/last-$kind" || . "$node/steps/$last/env"
    done
    for name; do printf '%s\0' "${!name}"; done
}
