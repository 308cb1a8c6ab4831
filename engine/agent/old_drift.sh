# What a node can tell about its own drift.

# Reads arrays of paths from stdin, and prints "KIND HASH  PATH" for those that are there, each ended by a NUL.
sign_files() {
    local path kind
    local -a files links
    eval "$(cat)"
    for kind in file program; do
        for path in "${files[@]}"; do
            [[ -f $path && ! -L $path ]] || continue
            if [[ -x $path ]]; then [[ $kind == program ]]; else [[ $kind == file ]]; fi && printf '%s\0' "$path"
        done | xargs -0r sha256sum -z -- 2>/dev/null | sed -z "s/^/$kind /"
    done
    for path in "${links[@]}"; do
        [[ -L $path ]] && printf 'link %.64s  %s\0' "$(readlink -n "$path" | sha256sum)" "$path"
    done
    command -v sha256sum >/dev/null || fail "Checking files needs sha256sum."
}

# Reads paths, and prints those that last changed while a step ran which went on to succeed.
changed_by_steps() {
    local path witness step
    local -a good=()
    for step in "$node"/steps/*; do
        [[ $(cat "$step/exit" 2>/dev/null) == "0 "* ]] && good+=("$step")
    done
    while IFS= read -r -d '' path; do
        witness=$path
        until [[ -e $witness || ! $witness ]]; do witness=${witness%/*}; done # a removal shows in its folder's time
        for step in "${good[@]}"; do
            [[ $(find "${witness:-/}" -maxdepth 0 -cnewer "$step/agent.sh" ! -cnewer "$step/exit") ]] || continue
            printf '%s\0' "$path" && break
        done
    done
    return 0
}

# lost_mounts TARGET...
lost_mounts() {
    local target
    for target in "$@"; do
        is_mounted "$target" || printf '%s\0' "$target"
    done
}

# An engine that does not answer is an error, and no proof that the container has gone.
if_container_gone() {
    local container container_home
    local -a engine_command bound copied
    load_container || return 0
    engine container ls >/dev/null || exit 1
    engine container inspect "$container" >/dev/null 2>&1 || echo yes
}
