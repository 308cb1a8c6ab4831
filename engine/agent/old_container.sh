# Making, starting and removing the node's container. $node/container holds:
#   engine  the command that reaches the engine, stored before anything is made
#   facts   the container's id, its home and its mounts, stored once it is whole
#   logs    hard links to steps' logs. It is bound inside, so that a daemon can write on after its step has ended
#   copied  as old as the last copy of the single files
#   sums    the digest of each single file, as it was last copied in
#   kept    lists the copies of edited single files that the user has not been told of
#   user    the id that the container's user has on the host

# Sets $engine_command, $container, $container_home, $bound and $copied, which the caller keeps local.
load_container() {
    # shellcheck disable=SC1091
    { . "$node/container/engine" && . "$node/container/facts"; } 2>/dev/null
}

# What an engine leaves running must not count as a step's, nor hold our lock.
engine() (
    unset MUSTER_STEP LC_MUSTER_STEP
    exec "${engine_command[@]}" "$@" 9>&-
)

is_podman() {
    [[ $(engine --version 2>/dev/null) == podman* ]]
}

# find_engine NAME...: sets $engine_command to the first that answers, and else $complaint, if any is installed.
find_engine() {
    local name said
    for name in "$@"; do
        command -v "$name" >/dev/null || continue
        engine_command=("$name")
        said=$(engine ps -q 2>&1) && return
        engine_command=(sudo -n "$name")
        engine ps -q >/dev/null 2>&1 && return
        complaint+="$name does not answer, with or without sudo: $said"$'\n'
    done
    return 1
}

# need_engine NAME...
need_engine() {
    local complaint=''
    find_engine "$@" && return
    [[ ! $complaint ]] && apt_provide "${1/docker/docker.io}" && find_engine "$1" && return
    [[ ! $complaint ]] || fail "$complaint"
    fail "This node has no $1, which muster installs only with sudo and apt-get. Use an image that has it."
}

# fetch_image ALWAYS SERVER USERNAME PASSWORD: may lengthen $image. The login lasts for this one pull.
fetch_image() {
    local said credentials=$node/container/login
    local -a before=() after=()
    [[ ! $1 ]] && engine image inspect -- "$image" >/dev/null 2>&1 && return
    # podman does not assume Docker Hub.
    [[ $image =~ ^([^/]*[.:][^/]*|localhost)/ ]] || ! is_podman || image=docker.io/$image
    if [[ $4 ]]; then
        (umask 077 && mkdir -p "$credentials") || exit 1
        if is_podman; then after=(--authfile "$credentials/config.json"); else before=(--config "$credentials"); fi
        said=$(printf '%s' "$4" |
            engine "${before[@]}" login "${after[@]}" --username="$3" --password-stdin -- "$2" 2>&1)
    fi && said=$(engine "${before[@]}" pull "${after[@]}" --quiet -- "$image" 2>&1)
    local status=$?
    rm -rf "$credentials"
    ((status == 0)) || fail "Cannot pull $image: $said"
}

# has_option NAME...: among $options.
has_option() {
    local option name
    for option in "${options[@]}"; do
        for name in "$@"; do [[ $option == "$name" || $option == "$name"=* ]] && return; done
    done
    return 1
}

# read_run_options LINE: sets $options. With --rm, a reboot would lose the setup.
read_run_options() {
    local option
    [[ $1 ]] || return 0
    (eval "$(login_snapshot)" && eval "set -- $1" && printf '%s\0' "$@") >"$node/container/options" 9>&- ||
        fail "The container's run options are not a line of shell: $1"
    while IFS= read -r -d '' option; do
        [[ ! $option || $option == --rm ]] || options+=("$option")
    done <"$node/container/options"
    rm -f "$node/container/options"
}

# add_gpus NEEDED
add_gpus() {
    has_option --gpus --runtime || [[ ${options[*]} == *nvidia.com/gpu* ]] && return
    nvidia-smi -L >/dev/null 2>&1 || return 0
    if is_podman; then
        [[ $(nvidia-ctk cdi list 2>/dev/null) == *nvidia.com/gpu=all* ]] ||
            sudo -n nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml >/dev/null 2>&1 &&
            options+=(--device nvidia.com/gpu=all) && return
    elif command -v nvidia-container-runtime-hook >/dev/null; then
        options+=(--gpus all) && return
    elif [[ $(engine info --format '{{json .Runtimes}}') == *'"nvidia"'* ]]; then
        options+=(--runtime nvidia) && return
    fi
    [[ ! $1 ]] || fail "A container gets GPUs only through NVIDIA's Container Toolkit. Use an image that has it."
}

# A third of the free memory, and at most 200 GB.
add_shared_memory() {
    local kb
    has_option --shm-size --ipc && return
    kb=$(($(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' /proc/meminfo) / 3))
    options+=(--shm-size "$((kb < 200 << 20 ? kb : 200 << 20))k")
}

# Sorts $targets into $bound and $copied. A single file is copied, since a bound one goes stale when it is replaced.
sort_targets() {
    local target path
    for target in "${if_present[@]}"; do [[ -e $HOME${target#\~} ]] && targets+=("$target"); done
    for target in "${targets[@]}"; do
        path=${target/#\~/"$HOME"}
        [[ -f $path ]] && copied+=("$target") && continue
        [[ $path != *:* ]] || fail "$target cannot be bound in a container, because of its colon."
        make_root "$path"
        bound+=("$target")
    done
}

# run_container ARG...: sets $container. Its bash only waits for input, and reaps orphans.
run_container() {
    local said=$node/container/said
    container=$(engine run --detach --interactive --label "muster.node=${node#"$HOME"/.muster/}" \
        "${options[@]}" "$@" 2>"$said") && inside true 2>>"$said" && return
    [[ ! $container ]] || engine logs --tail 10 "$container" >>"$said" 2>&1
    discard_containers
    fail "The container did not start, or its image has no bash: $(tail -n 15 "$said")"
}

# own_containers FILTER...: a name alone may be someone else's.
own_containers() {
    engine ps --all --quiet --filter "label=muster.node=${node#"$HOME"/.muster/}" "$@"
}

discard_containers() {
    local ids id
    ids=$(own_containers) || fail "Cannot ask the container engine what it runs."
    for id in $ids; do
        engine kill "$id" >/dev/null 2>&1 # podman's rm would wait for a bash that ignores TERM
        engine rm --force --volumes "$id" >/dev/null || fail "Cannot remove the container $id."
    done
}

# Safe when there is none. What runs inside gets TERM first.
remove_container() {
    local container container_home
    local -a engine_command bound copied
    [[ -f $node/container/engine ]] || return 0
    kill_inside "$node/container"
    load_container
    discard_containers
    rm -rf "$node/container/"{facts,engine,logs,sums,user}
}

# set_container SETTINGS SERVER USERNAME PASSWORD: the old one goes only once the new image is here.
set_container() {
    local image name run_options always_pulls keeps_entrypoint detects_gpus needs_gpus needs_devices sizes_shared_memory
    local container container_home
    local -a engines targets if_present remounted engine_command options=() bound=() copied=()
    eval "$1"
    mkdir -p "$node/container" || exit 1
    # A call whose connection dropped may still be at work.
    { exec 9>"$node/container/lock" && flock 9; } || fail "Containers need flock on the node. Install util-linux there."
    need_engine "${engines[@]}"
    if engine container inspect -- "$name" >/dev/null 2>&1 && [[ ! $(own_containers --filter "name=^/?$name\$") ]]; then
        fail "A container called $name is there already, and is not this node's. Remove it, or choose another name."
    fi
    fetch_image "$always_pulls" "${@:2}"
    read_run_options "$run_options"
    has_option --net --network || options+=(--network host)
    [[ ! $detects_gpus ]] || add_gpus "$needs_gpus"
    [[ ! $needs_devices ]] || options+=(--privileged)
    [[ ! $sizes_shared_memory ]] || add_shared_memory
    if [[ ! $keeps_entrypoint && -r /dev/fuse ]]; then
        options+=(--device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined)
    fi
    options=(--name "$name" --security-opt label=disable "${options[@]}")
    sort_targets
    remove_container
    publish "$node/container/engine" "engine_command=(${engine_command[*]})" || exit 1
    # systemd would end a user's own containers with the last login.
    [[ $UID == 0 || ${engine_command[0]} == sudo ]] || ! is_podman || loginctl enable-linger >/dev/null 2>&1
    release_buckets
    (make_container)
    local status=$?
    exec 9>&- # or a mount would hold the lock
    restore_buckets
    return "$status"
}

make_container() {
    local target owner
    local -a survey volumes=(--volume "$node/container/logs:/.muster-logs")
    # Only a container can tell where its home is, and which of the mounts' parents the engine is going to make.
    run_container --entrypoint bash -- "$image"
    inside survey_container "${bound[@]}" "${copied[@]}" >"$node/container/survey" || exit 1
    discard_containers
    mapfile -d '' survey <"$node/container/survey"
    container_home=${survey[0]} owner=${survey[1]}
    [[ ${survey[2]} ]] || options=(--env LANG=C.UTF-8 --env LC_ALL=C.UTF-8 "${options[@]}")
    for target in "${bound[@]}"; do
        volumes+=(--volume "${target/#\~/"$HOME"}:${target/#\~/"$container_home"}")
        [[ " ${remounted[*]} " != *" $target "* ]] || volumes[-1]+=:rslave
    done
    mkdir -p "$node/container/logs" && chmod 711 "$node/container/logs" || exit 1
    if [[ $keeps_entrypoint ]]; then
        run_container "${volumes[@]}" -- "$image" bash
    else
        run_container "${volumes[@]}" --entrypoint bash -- "$image"
    fi
    as_root=1 inside furnish_container "$owner" "${survey[@]:3}" || exit 1
    publish "$node/container/user" "$(stat -c %u "$node/container/logs/.user")" || exit 1
    rm -f "$node/container/copied"
    copy_single_files
    publish "$node/container/facts" "$(
        printf 'container=%q container_home=%q\n' "$container" "$container_home"
        echo "bound=(${bound[*]@Q}) copied=(${copied[*]@Q})"
    )"
}

# Inside. survey_container TARGET...: prints the home, the user, why UTF-8 is no locale, and the missing parents.
survey_container() {
    local path
    printf '%s\0' "${HOME%/}" "$UID:${GROUPS[0]}" "$(env LC_ALL=C.UTF-8 bash -c : 2>&1)"
    for path in "${@/#\~/"${HOME%/}"}"; do
        while path=${path%/*} && [[ $path && ! -e $path ]]; do printf '%s\0' "$path"; done
    done
}

# Inside, as root. furnish_container OWNER FOLDER...
furnish_container() {
    mkdir -p "$node" /etc/ssh/ssh_config.d "${@:2}" && chmod 700 "$node" && chown "$1" "$node" "${@:2}" || exit 1
    : >/.muster-logs/.user && chown "$1" /.muster-logs/.user || exit 1
    echo "Include $node/ssh_config" >/etc/ssh/ssh_config.d/muster.conf
    # git would refuse a synced repository, whose owner is the node's user.
    printf '[safe]\n\tdirectory = *\n' >>/etc/gitconfig
}

# Copies those that are newer than the last copy, so that a setup's edit of another one stays.
copy_single_files() {
    local target path
    publish "$node/container/copying" '' || exit 1
    for target in "${copied[@]}"; do
        path=${target/#\~/"$HOME"}
        # By its change time, since a copy from a bucket keeps the object's own.
        [[ -f $path && ! $(find -H "$node/container/copied" -newermc "$path" 2>/dev/null) ]] || continue
        replace_single_file "$path" "${target/#\~/"$container_home"}"
    done
    mv -f "$node/container/copying" "$node/container/copied"
}

# replace_single_file FILE PLACE: first keeps a copy on the host of what was edited inside.
replace_single_file() {
    local new old nothing copy record=$node/container/sums$2
    new=$(sha256sum <"$1") && nothing=$(sha256sum </dev/null) && old=$nothing || exit 1
    if [[ -f $node/container/copied ]]; then
        old=$(set -o pipefail && as_root=1 inside print_if_there "$2" | sha256sum) || fail "Cannot read $2 inside."
    fi
    if [[ $old != "$nothing" && $old != "$new" && $old != "$(cat "$record" 2>/dev/null)" ]]; then
        copy=$node/overwritten/$(date +%Y%m%dT%H%M%S)-container-${old:0:8}$2
        (umask 077 && mkdir -p "${copy%/*}" && as_root=1 inside cat "$2" >"$copy") || fail "Cannot keep a copy of $2."
        printf '%s\0' "$2" "$copy" >>"$node/container/kept"
    fi
    copy_inside "$1" "$2"
    mkdir -p "${record%/*}" && publish "$record" "$new" || exit 1
}

print_if_there() {
    [[ ! -f $1 ]] || cat "$1"
}

# Prints, once, each edited single file and where its copy is.
take_kept_edits() {
    [[ ! -f $node/container/kept ]] || { cat "$node/container/kept" && rm "$node/container/kept"; }
}

# Prints rclone's options for a mount that the container must see. The kernel then keeps the host's other users out.
shared_mount_options() {
    local user=$UID
    echo --allow-other
    if [[ -f $node/container/user ]]; then
        user=$(<"$node/container/user")
    elif [[ -f $node/container/facts ]]; then
        return 0 # a container from before its user was recorded could be shut out too
    fi
    if ((user == UID || user == 0)); then
        echo --default-permissions --umask 077
    else
        echo --default-permissions --umask 007 --uid "$user" # this user comes in by its group
    fi
}

# For whoever has just written to the mounts.
refresh_container() {
    local container container_home target path
    local -a engine_command bound copied
    load_container || return 0
    for target in "${bound[@]/#/f}" "${copied[@]/#/d}"; do
        path=${target:1}
        test "-${target:0:1}" "${path/#\~/"$HOME"}" || continue
        fail "$path cannot change between a file and a folder in a container. Apply once without that mount."
    done
    ((${#copied[@]})) || return 0
    (start_container) && copy_single_files
}

container_runs() {
    [[ $(engine container inspect --format '{{.State.Running}}' "$container" 2>/dev/null) == true ]]
}

# Starts one that a boot has stopped.
start_container() {
    local container container_home target said status
    local -a engine_command bound copied
    load_container || fail "This node's container was not made. Run \`muster apply\`."
    container_runs && return
    exec 9>"$node/container/lock" && flock 9
    container_runs && return
    unset MUSTER_STEP LC_MUSTER_STEP
    for target in "${bound[@]}"; do make_root "${target/#\~/"$HOME"}"; done
    release_buckets
    said=$(engine start "$container" 2>&1)
    status=$?
    exec 9>&-
    (restore_buckets) >/dev/null 2>&1
    ((status == 0)) || fail "Cannot start this node's container: $said"
}

# wake_container BOOT: once for each. An engine that fails must not lock anyone out; a login tries again, and may fail.
wake_container() {
    [[ -f $node/container/facts && $(cat "$node/container/boot" 2>/dev/null) != "$1" ]] || return 0
    (start_container) >/dev/null 2>&1
    publish "$node/container/boot" "$1"
}

# reclaim_inside FOLDER...: has the container's root give synced folders back to this user.
reclaim_inside() {
    local container container_home path target
    local -a engine_command bound copied paths=()
    load_container && (start_container) || return
    for path in "$@"; do
        for target in "${bound[@]}"; do
            local outer=${target/#\~/"$HOME"}
            [[ $path/ != "$outer"/* ]] || paths+=("${target/#\~/"$container_home"}${path#"$outer"}")
        done
    done
    ((${#paths[@]})) && as_root=1 inside take_over "${paths[@]}"
}

# Inside, as root. The logs' folder shows which id the node's user has in here.
take_over() {
    printf '%s\0' "$@" | xargs -0 chown -h "$(stat -c %u:%g /.muster-logs)" --
}
