# The node's side of a sync, which keeps these in $node:
#   synced.json      what muster put here: a line of JSON, then a line with each later sync's changes
#   synced.id        the sync that wrote the last of it; or one that has begun since, and a "+"
#   synced.pending   while a sync is unfinished, the paths that may be half sent or gone
#   synced.draft.ID  that sync's line, after a newline if it holds only changes
#   adopted          files in the record that muster never sent, since the node had them already
# A call on a connection that stalled may arrive at any later time, so each names its sync.

sync_record() {
    cat "$node/synced.json" 2>/dev/null || printf '{}'
    printf '\0'
    cat "$node/synced.pending" 2>/dev/null || true
}

# Makes a folder and its missing parents, owned by this user, with sudo only where needed.
make_root() {
    [[ -d $1 ]] && return
    [[ ! ${1%/*} ]] || make_root "${1%/*}"
    [[ -e $1 || -L $1 ]] && fail "$1 is in the way of a synced folder."
    mkdir "$1" 2>/dev/null || [[ -d $1 ]] || { sudo -n mkdir "$1" && sudo -n chown "$UID:${GROUPS[0]}" "$1"; } 2>/dev/null ||
        fail "Cannot make $1: ${1%/*}/ is not writable, and sudo does not help."
}

# A mount in a folder of root's, such as a file in /etc, is written with sudo.
choose_rights() {
    local root
    as=()
    for root in "$@"; do
        [[ -w $root ]] && continue
        sudo -n test -w "$root" 2>/dev/null && as=(sudo -n) && continue
        reclaim_inside "$root" >/dev/null 2>&1 && [[ -w $root ]] && continue
        fail "$root is not writable, and sudo does not help."
    done
}

# reclaim FOLDER...: takes back the synced folders that a job has made root's, as one in a container does.
# The files in them can then be replaced, whoever owns them.
reclaim() {
    local path
    local -a lost=()
    for path in "$@"; do [[ -d $path && ! -L $path && ! -O $path ]] && lost+=("$path"); done
    if ((${#lost[@]})) && [[ -d $node/container ]]; then # which stays when the container has gone
        reclaim_inside "${lost[@]}" >/dev/null 2>&1 || sudo -n chown -h "$UID:${GROUPS[0]}" -- "${lost[@]}" 2>/dev/null
        # One that was closed to this user may have hidden others.
        for path in "${lost[@]}"; do [[ -O $path ]] || return; done
        reclaim "$@"
    fi
}

overtaken() {
    fail "Another sync has overtaken this one."
}

# sync_at_once ID LAST_ID ARRAYS BASE64_ARCHIVE ROOT...: all three steps of a small sync.
sync_at_once() {
    sync_prepare "${@:1:3}" || return
    [[ -f $node/synced.draft.$1 ]] || return 0 # it is blocked, or was done before
    printf %s "$4" | base64 -d | sync_extract "$1" "${@:5}" && sync_commit "$1"
}

# sync_prepare ID LAST_ID [ARRAYS]: removes what is obsolete, and prints the paths that are in the way.
# It prints "changed" instead if a guarded path is no longer as it was inspected.
# The arrays, of absolute paths, may come on stdin.
sync_prepare() {
    local path guard last stamps copies LC_ALL=C # in which long lists take half the time
    local -a roots guards old_files old_links old_folders folders files links volatile record
    local -a guarded copied moved adopted
    eval "${3:-$(cat)}" && [[ ${record[0]} ]] || exit 1 # the last array, which input that was cut short lacks
    load last "$node/synced.id"
    [[ $last != "$1" ]] || return 0
    [[ $last == "$2" || $last == "$1+" ]] || overtaken
    # This shuts out any other that set out from the same record. A full disk must not keep it from removing files.
    printf %s+ "$1" 2>/dev/null >"$node/synced.id"
    local -a clear=()
    for path in "${roots[@]}"; do # one below a link that is about to go is made later, and not where the link leads
        for guard in "${old_links[@]}"; do [[ $path/ == "$guard"/* && -L $guard ]] && continue 2; done
        make_root "$path"
        clear+=("$path")
    done
    choose_rights "${clear[@]}"
    reclaim "${guards[@]}" "${folders[@]}"
    if [[ $stamps && ! -f $node/synced.draft.$1 && $(stamp_paths "${guarded[@]}" | sha256sum) != "$stamps "* ]]; then
        printf 'changed\0'
        return
    fi
    for path in "$node"/synced.draft.*; do [[ ! -e $path ]] || rm -f "$path"; done
    : >>"$node/synced.pending" || exit 1
    set_aside "$copies" "${copied[@]}"
    move_aside "$copies" "${moved[@]}"
    # A link that a job put in a folder's place would lead removals out of the mount.
    local -a diverted=() doomed=()
    for path in "${guards[@]}"; do [[ -L $path ]] && diverted+=("$path"); done
    for path in "${old_files[@]}"; do [[ -f $path && ! -L $path ]] && doomed+=("$path"); done
    for path in "${old_links[@]}"; do [[ -L $path ]] && doomed+=("$path"); done
    # On a static host a file is removed later, and only if it is unchanged. Just what is in the way goes now.
    local -A needed=()
    [[ ! -e $node/placed ]] || for path in "${folders[@]}" "${files[@]}" "${links[@]}"; do needed[$path]=1; done
    [[ ! -e $node/placed ]] || for path in "${roots[@]}"; do
        while [[ $path == /?* ]]; do needed[$path]=1 path=${path%/*}; done
    done
    ((${#doomed[@]} == 0)) || for path in "${doomed[@]}"; do
        [[ ! -e $node/placed ]] || is_within_needed "$path" || continue
        for guard in "${diverted[@]}"; do [[ $path == "$guard"/* ]] && continue 2; done
        printf '%s\0' "$path" >&3
        printf '%s\0' "$path"
    done 3>>"$node/synced.pending" | xargs -0 "${as[@]}" rm -f -- || exit 1
    ((${#old_folders[@]} == 0)) || printf '%s\0' "${old_folders[@]}" | xargs -0 "${as[@]}" rmdir -- 2>/dev/null
    {
        for path in "${folders[@]}"; do [[ -L $path || (-e $path && ! -d $path) ]] && printf '%s\0' "$path"; done
        for path in "${files[@]}"; do [[ -d $path && ! -L $path ]] && printf '%s\0' "$path"; done
        for path in "${links[@]}"; do [[ -e $path && ! -L $path ]] && printf '%s\0' "$path"; done
    } >"$node/blocked"
    if [[ -s $node/blocked ]]; then
        cat "$node/blocked"
    else
        for path in "${roots[@]}"; do make_root "$path"; done
        for path in "${adopted[@]}"; do printf '%s\0' "$path" || exit 1; done >"$node/adopted"
        printf '%s\0' "${files[@]}" "${links[@]}" >>"$node/synced.pending"
        for path in "${volatile[@]}"; do printf '%s\0' "$path"; done >"$node/volatile.list"
        publish "$node/synced.draft.$1" "${record[0]}"
    fi
}

# Whether a path, or a folder above it that is to become something else, is in `needed`.
is_within_needed() {
    local above
    [[ ${needed[$1]} ]] && return
    for above in "${old_folders[@]}"; do [[ ${needed[$above]} && $1 == "$above"/* ]] && return; done
    return 1
}

# sync_extract ID ROOT...: unpacks stdin. Files get the node's own time, so that builds see them as new.
sync_extract() {
    [[ -f $node/synced.draft.$1 ]] || overtaken
    shift
    choose_rights "$@"
    local -a sparing=()
    [[ ! -e $node/placed ]] || sparing=(--no-overwrite-dir) # the modes of a static host's own folders
    # A connection that stalled may still deliver, and its tar would then cut short a file that this one has written.
    [[ ! -s $node/extracting ]] || kill_here "$node/extracting" 0
    echo >"$node/extracting" || exit 1
    # sudo hides a process's variables, so it gets a parent that shows them.
    ((${#as[@]} == 0)) || as=(bash -c '"$@"; exit' - "${as[@]}")
    MUSTER_STEP=$node/extracting "${as[@]}" tar -xpmf - -C / "${sparing[@]}" && : >"$node/extracting" && return
    : >"$node/extracted" # what changes later is not tar's doing
    # tar may say only that it wrote too little.
    df -Pk "$@" 2>/dev/null | awk 'NR > 1 && $2 > 0 && $4 < 1024 { print "No space left on device " $6 }' | uniq >&2
    return 1
}

# sync_commit ID: a call of its own, since tar takes a stream that was cut between two files for a whole one.
sync_commit() {
    local draft=$node/synced.draft.$1 last first
    if [[ ! -f $draft ]]; then
        load last "$node/synced.id" && [[ $last == "$1" ]] && return
        overtaken
    fi
    [[ ! -s $node/extracting ]] || overtaken
    refresh_container || exit 1
    [[ ! -e $node/volatile.tar ]] || rm -f "$node/volatile.tar"
    if [[ -s $node/volatile.list ]]; then # a copy on the disk of what a boot erases
        # A job may have removed some, which is no reason to fail.
        tar -cf "$node/volatile.tar" -C / --no-recursion --null -T "$node/volatile.list" 2>/dev/null
        if ! tar -tf "$node/volatile.tar" >/dev/null 2>&1; then
            rm -f "$node/volatile.tar"
            fail "The disk has no room for a copy of the files that a boot erases."
        fi
        publish "$node/volatile.boot" "$(boot_id)"
    fi
    # While synced.pending is there, nothing is taken on trust from either file.
    printf %s "$1" >"$node/synced.id" && read -r -N 1 first <"$draft" || exit 1
    if [[ $first == $'\n' ]]; then
        printf %s "$(<"$draft")" >>"$node/synced.json"
    else
        mv -f "$draft" "$node/synced.json"
    fi && exec rm -f "$draft" "$node/synced.pending"
}
