# What a login and a script find, on a host or in a container. $node is the node's folder, as it is seen there.
# shellcheck shell=bash disable=SC2016,SC2154

raise_file_limit() {
    ulimit -Sn 1048576 2>/dev/null || ulimit -Sn hard 2>/dev/null || true
}

# read_profiles FILE GUARD: most .bashrc files return at once unless the shell is interactive, so an interactive one
# reads them, after GUARD, and writes down the result. The braces keep the user's aliases out of these lines.
# An image's PATH is kept, which Debian's /etc/profile would drop.
read_profiles() {
    bash --norc -i -c '{
        unset HISTFILE
        muster_path=$PATH muster_node=$1
        eval "set --; $2"
        [[ -r /etc/profile ]] && . /etc/profile
        [[ ! ${MUSTER_CONTAINER-}${MUSTER_KEEPS_PATH-} || $PATH == *"$muster_path"* ]] || PATH=$muster_path:$PATH
        for muster_hook in "$muster_node"/tools/*.hook; do [[ -r $muster_hook ]] && . "$muster_hook"; done
        for muster_profile in ~/.bash_profile ~/.bash_login ~/.profile /dev/null; do
            [[ -r $muster_profile ]] && break
        done
        . "$muster_profile"
        read -r -d "" muster_profile <"$muster_profile" || :
        [[ $muster_profile == *bashrc* ]] || . ~/.bashrc
        PATH=${MUSTER_BIN:+$MUSTER_BIN:}$PATH${muster_path_end-}
        [[ ! ${muster_file+guarded} ]] || { trap - DEBUG; unset -f exec exit; }
        { echo "shopt -s extglob" && export -p && declare -f && alias -p && umask -p; } >>"$0" || echo -n >|"$0"
    }' "$1" "$node" "$2" </dev/null >/dev/null 2>&1
    [[ -s $1 ]]
}

# write_login FILE: a script that makes any bash look like a person's login. If a profile ends the shell, as `exec zsh`
# does, all are read again with `exec`, `exit` and `set -e` disarmed, and with a note of the file that is being read.
write_login() {
    local guard='muster_file= muster_exits=0
        exec() { ((BASHPID == $$)) || builtin exec "$@"; }
        exit() { ((BASHPID == $$ && muster_exits++ < 10)) || builtin exit "$@"; }
        muster_note='\''set +e; [[ ${BASH_SOURCE-} == "$muster_file" || ${FUNCNAME-} == exit || $BASHPID != "$$" ]] ||
            { muster_file=${BASH_SOURCE-}; echo "$muster_file" >|"$0.at"; }'\''
        set -T; trap "$muster_note" DEBUG' culprit=''
    if [[ -e $1 ]]; then : >"$1"; else (umask 077 && : >"$1"); fi || return
    if ! read_profiles "$1" ''; then
        read_profiles "$1" "$guard" || read -r culprit <"$1.at"
        rm -f "$1.at"
    fi 2>/dev/null
    echo 'shopt -u extglob; shopt -s expand_aliases' >>"$1" || return
    [[ ! $culprit ]] || echo "muster: $culprit ends the shell that reads it, so what it sets would be missing." \
        'Put the line that does so under `if [ -t 0 ]`.' >&2
    read -r guard <"$1" && [[ $guard == 'shopt -s extglob' ]]
}

# in_login FOLDER ARG...: runs bash with the login, the cluster's variables and FOLDER/env in place.
in_login() {
    local folder=$1
    shift
    raise_file_limit
    # Without all of it the script would run in the wrong folder, and with no variables.
    write_login "$folder/prelude" && printf 'unset BASH_ENV; . %q; . %q' "$node/env" "$folder/env" >>"$folder/prelude" ||
        return
    [[ ! -e $folder/stopped ]] || return 143 # the profiles' shell ignores TERM
    BASH_ENV=$folder/prelude bash "$@"
}

# outlasting COMMAND...: a site's container ends with its first process, so after a TERM this waits for the others.
outlasting() {
    local was_ended='' status reader
    exec 9> >(trap '' TERM && cat)
    reader=$!
    trap was_ended=1 TERM
    "$@"
    status=$?
    exec 9>&-
    [[ ! $was_ended ]] || wait "$reader"
    return "$status"
}

login_snapshot() {
    local file=$node/login.$BASHPID.$RANDOM status
    write_login "$file" && cat "$file"
    status=$?
    rm -f "$file"
    return "$status"
}

# login_shell [COMMAND]: for `muster ssh`, which neither a broken profile nor a full disk may lock out.
login_shell() {
    local prelude
    raise_file_limit
    prelude="$(login_snapshot)"$'\n'"$(printf '. %q' "$node/env")"
    [[ $1 || ! -t 0 ]] ||
        exec bash --rcfile <(echo "$prelude" && printf '[[ ! -r ~/.bashrc ]] || . ~/.bashrc\n. %q\n' "$node/env")
    eval "$prelude"
    eval "${1:-exec bash}"
}
