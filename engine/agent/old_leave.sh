# muster's footprint on a static host: recording what it puts there, and removing just that again.
#
# $node/placed lists "HASH PATH" for each version of each path that was sent, and "made PATH" for a folder or
# file that muster had to make. Clusters and hosts may share a home, so a path goes with the last node that lists it.
# A file of the user's that a sync overwrites waits in ~/.muster/originals. Every list here has NULs between its items.

# with_home_lock COMMAND...: one at a time in this home, where flock exists and the file system has locks.
with_home_lock() (
    exec 9>>~/.muster/lock || exit 1
    flock 9 2>/dev/null
    "$@"
)

# Prints what is the same for all hosts that share this home.
home_id() {
    ln -s "$HOSTNAME.$$.$RANDOM" ~/.muster/home-id 2>/dev/null
    readlink ~/.muster/home-id
}

# Sets $machine, and fills `others` with the list of another node that holds each path, and `their` with its entries.
# A path outside the home is the same one only on the same machine.
read_other_nodes() {
    local list entry is_here
    [[ -e $node/machine ]] || publish "$node/machine" "$HOSTNAME" || exit 1
    machine=$(<"$node/machine")
    for list in ~/.muster/*/*/placed; do
        [[ -f $list && $list != "$node/placed" ]] || continue
        [[ $(<"${list%/*}/machine") == "$machine" ]] && is_here=1 || is_here=''
        while IFS= read -r -d '' entry; do
            [[ $is_here || $entry == *" $HOME/"* ]] && others[${entry#* }]=$list their[$entry]=1
        done <"$list"
    done
}

# Fills `mine` with each path's hashes.
read_placed() {
    local entry
    [[ -f $node/placed ]] || return 0
    while IFS= read -r -d '' entry; do mine[${entry#* }]+=" ${entry%% *}"; done <"$node/placed"
}

# Sets $original.
original_of() {
    if [[ $1 == "$HOME"/* ]]; then
        original=~/.muster/originals/home${1#"$HOME"}
    else
        original=~/.muster/originals/on-$machine$1
    fi
}

as_user_or_root() {
    "$@" 2>/dev/null || sudo -n "$@" 2>/dev/null
}

# Fills `items` from stdin, up to an empty one. This comes before the lock, which a stalled link must not hold.
read_items() {
    local item
    while IFS= read -r -d '' item; do
        [[ $item ]] || return 0
        items+=("$item")
    done
    fail "The list of paths was cut short."
}

# Reads the entries that are about to be placed. Prints each path at which another cluster keeps something else.
claim_paths() {
    local -a items=()
    read_items
    with_home_lock claim_while_locked "${items[@]}"
}

claim_while_locked() {
    local entry kind path machine original
    local -A mine=() others=() their=()
    read_other_nodes
    read_placed
    for entry in "$@"; do
        kind=${entry%% *} path=${entry#* }
        [[ "${mine[$path]} " != *" $kind "* ]] || continue
        if [[ $kind == made ]]; then
            [[ ${their[$entry]} || (! -e $path && ! -L $path) ]] || continue
        elif [[ ${others[$path]} ]]; then
            [[ ${their[$entry]} || ${others[$path]} == "${node%/*}"/* ]] || printf '%s\0' "$path"
        elif [[ ! ${mine[$path]} && (-f $path || -L $path) ]]; then
            # tar unlinks what it overwrites, so a second name keeps the file, and takes no space.
            original_of "$path"
            [[ -d ${original%/*} ]] || (umask 077 && mkdir -p "${original%/*}") || exit 1
            ln -Pf "$path" "$original" 2>/dev/null || [[ $path -ef $original ]] ||
                as_user_or_root cp -pP "$path" "$original" || fail "Cannot keep a copy of $path, which a sync overwrites."
        fi
        printf '%s\0' "$entry" >&3 || exit 1
    done 3>>"$node/placed"
}

# Reads the paths that are still wanted, and gives up the others. Prints those that stay, having been changed here.
release_paths() {
    local -a items=()
    read_items
    with_home_lock release_while_locked "${items[@]}"
}

# shellcheck disable=SC2120
release_while_locked() {
    local entry kind path machine original
    local -A mine=() others=() their=() wanted=() sent=()
    local -a going=() made=()
    for path in "$@"; do wanted[$path]=1; done
    read_other_nodes
    read_placed
    for path in "${!mine[@]}"; do
        for kind in ${mine[$path]}; do
            if [[ ${wanted[$path]} ]]; then
                printf '%s\0' "$kind $path" || exit 1
            elif [[ ${others[$path]} ]]; then
                printf '%s\0' "$kind $path" >>"${others[$path]}"
            elif [[ $kind == made ]]; then
                made+=("$path")
            else
                [[ ${sent[$path]} ]] || going+=("$path")
                sent[$path]+=" ${kind#*:}"
            fi
        done
    done >"$node/placed.draft"
    remove_unchanged
    for path in "${going[@]}"; do put_back "$path"; done
    # Reversed, so that a folder comes after what it holds.
    for path in "${made[@]}"; do printf '%s\0' "$path"; done | LC_ALL=C sort -rz | while IFS= read -r -d '' path; do
        if [[ -d $path ]]; then
            [[ $(ls -A "$path") ]] || as_user_or_root rmdir "$path"
        elif [[ -f $path && ! -L $path && ! -s $path ]]; then
            rm -f "$path"
        fi
    done
    mv -f "$node/placed.draft" "$node/placed"
}

# Of `going`, removes what still is as it was `sent`.
remove_unchanged() {
    local line digest path
    local -a files=() links=() unchanged=()
    ((${#going[@]})) || return 0
    for path in "${going[@]}"; do if [[ -L $path ]]; then links+=("$path"); else files+=("$path"); fi; done
    declare -p files links | sign_files >"$node/signed" || exit 1
    while IFS= read -r -d '' line; do
        digest=${line#* } path=${line#*  }
        [[ "${sent[$path]} " == *" ${digest:0:32} "* || ${sent[$path]} == *" any"* ]] && unchanged+=("$path")
    done <"$node/signed"
    for path in "${unchanged[@]}"; do printf '%s\0' "$path"; done >"$node/signed"
    xargs -0r rm -f -- <"$node/signed" 2>/dev/null || xargs -0r sudo -n rm -f -- <"$node/signed" 2>/dev/null
    rm -f "$node/signed"
}

# put_back PATH: the user's own file returns, or lies beside a version that was changed here.
put_back() {
    original_of "$1"
    local place=$1
    if [[ -f $original || -L $original ]]; then
        [[ $1 -ef $original ]] && rm -f "$original" && return # the sync never came
        [[ ! -e $1 && ! -L $1 ]] || place=$1.before-muster
        [[ ! -e $place && ! -L $place ]] || place+=.$$
        [[ -d ${1%/*}/ ]] || as_user_or_root mkdir -p "${1%/*}"
        as_user_or_root mv "$original" "$place" || fail "Cannot put $original back at $place."
        [[ $place == "$1" ]] || printf '%s\0' "$1"
    elif [[ -f $1 || -L $1 ]]; then
        printf '%s\0' "$1"
    fi
}

# Each step that ever ran here, and each `muster exec` that left a process behind.
end_all_processes() {
    local step supervisor pid
    local -a waiting=()
    local -A steps=()
    for step in "$node"/steps/*/ "$node/idle/"; do steps[${step%/}]=1; done
    while IFS= read -r -d '' step; do
        [[ $step == "MUSTER_STEP=$node/"* ]] && steps[${step#*=}]=1
    done < <(grep -hsazF "MUSTER_STEP=$node/" /proc/[0-9]*/environ)
    for step in "${!steps[@]}"; do
        (
            if [[ -d $step && $step == "$node"/steps/* ]]; then stop_step "${step##*/}" cancelled; fi
            kill_processes "$step"
            # It leads a group of its own, in which the gang's watchers may still be waiting for a peer.
            supervisor=$(supervisor_of "$step")
            ! supervised "$step" "$supervisor" || kill -KILL -- "-$supervisor"
        ) </dev/null &
        waiting+=($!)
    done
    for pid in "${waiting[@]}"; do wait "$pid" || exit 1; done
}

# Takes muster off this host. It needs nothing from a client, so a person can call it too.
leave() {
    end_all_processes
    remove_container
    with_home_lock remove_traces </dev/null
}

drop_ssh_lines() {
    own_lines ~/.ssh/authorized_keys && own_lines ~/.ssh/config
}

remove_traces() {
    # Again afterwards, since a file that a sync overwrote comes back with the lines in it.
    drop_ssh_lines && release_while_locked && drop_ssh_lines || exit 1
    local lineage=${node%/*}
    # A copy that has another name is an original, which has just gone back.
    find "$node/overwritten" -depth \( -type d -empty -o ! -type d -links +1 \) -delete 2>/dev/null
    [[ ! -d $node/overwritten ]] || mv "$node/overwritten" "$HOME/muster-overwritten-${lineage##*/}-${node##*/}" || exit 1
    as_user_or_root rm -rf "$node" || fail "Cannot remove $node."
    rmdir "${node%/*}" 2>/dev/null
    find ~/.muster/originals -depth -type d -empty -delete 2>/dev/null
    compgen -G "$HOME/.muster/*/*/steps" >/dev/null || { rm -f ~/.muster/{lock,home-id} && rmdir ~/.muster; } 2>/dev/null
    return 0
}
