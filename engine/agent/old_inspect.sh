# Looking at files before muster replaces or removes them, and keeping copies.

# find_each EXPRESSION PATH...: as `${as[@]}`. Paths that do not exist are skipped.
find_each() {
    (($# > 1)) || return 0
    printf '%s\0' "${@:2}" | LC_ALL=C xargs -0 "${as[@]}" sh -c "exec find \"\$@\" -maxdepth 0 $1" find 2>/dev/null
}

stamp_paths() {
    find_each '-printf "%y %m %s %T@ %C@ %p\0>%l\0"' "$@"
}

# sync_inspect [ARRAYS]: prints four lists, each ended by an empty item. The arrays may come on stdin.
sync_inspect() {
    local root path LC_ALL=C
    local -a roots paths folders emptied inner as=()
    eval "${1:-$(cat)}" || exit 1
    command -v sha256sum >/dev/null || fail "A sync needs sha256sum."
    for root in "${roots[@]}"; do [[ -d $root && ! -w $root ]] && sudo -n true 2>/dev/null && as=(sudo -n); done
    ((${#emptied[@]} == 0)) || while IFS= read -r -d '' path; do
        inner+=("$path")
    done < <("${as[@]}" find "${emptied[@]}" -mindepth 1 -print0 2>/dev/null)
    stamp_paths "${node%/*}" "$node"/{synced.pending,extracting,extracted} "$node"/steps/*/{agent.sh,exit} \
        "${paths[@]}" "${folders[@]}" "${inner[@]}"
    printf '\0>'
    find_each '-type f -exec sha256sum {} +' "${paths[@]}"
    printf '\0\0'
    [[ ! -s $node/adopted ]] || cat "$node/adopted"
    printf '\0'
    [[ ! -e $node/placed ]] || cat ~/.muster/*/*/placed | grep -zF -f <(printf ' %s\n' "${paths[@]}") | sort -zu
    printf '\0'
}

# set_aside FOLDER PATH...: keeps a copy of each. tar unlinks what it replaces, so a second name will do.
set_aside() {
    local path copy
    for path in "${@:2}"; do
        copy=$node/overwritten/$1$path
        [[ (-f $path || -L $path) && ! -e $copy && ! -L $copy ]] || continue
        mkdir -p "${copy%/*}" || exit 1
        as_user_or_root ln -P "$path" "$copy" || as_user_or_root cp -pP "$path" "$copy" && continue
        rm -f "$copy"
        fail "Cannot keep a copy of $path, so it is not replaced."
    done
}

# move_aside FOLDER PATH...
move_aside() {
    local path
    set_aside "$@"
    for path in "${@:2}"; do [[ -d $path && ! -L $path ]] || as_user_or_root rm -f -- "$path"; done
}
