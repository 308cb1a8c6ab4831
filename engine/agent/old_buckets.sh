# Buckets, through rclone and the machine's own role. $node/buckets lists what is mounted, as calls to mount_bucket.

has_current_rclone() {
    [[ $(rclone lsjson --help 2>/dev/null) == *--stat* ]]
}

need_rclone() {
    has_current_rclone && { [[ $1 == COPY ]] || command -v fusermount3 || command -v fusermount; } >/dev/null && return
    apt_provide rclone fuse3 && { has_current_rclone || install_newer_rclone; } && return
    fail "Buckets need rclone 1.57 and FUSE, which muster installs only with sudo and apt-get. Use an image that has them."
}

# apt_provide PACKAGE...: a machine that has just booted may still be running apt itself.
apt_provide() {
    local tries
    { sudo -n true && command -v apt-get; } >/dev/null 2>&1 || return
    for tries in 1 2 3 4 5 6; do
        sudo -n apt-get update -qq >&2 && apt_install "$@" && return
        sleep $((tries * 5))
    done
    return 1
}

apt_install() {
    sudo -n env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq -y "$@" >&2
}

# Ubuntu before 24.04, which TPUs run, packages one that is too old.
install_newer_rclone() {
    local version=v1.68.2 package=$node/rclone.deb
    curl -fsSL --retry 5 -o "$package" "https://downloads.rclone.org/$version/rclone-$version-linux-$(dpkg --print-architecture).deb" &&
        apt_install "$package" && rm "$package"
}

# with_bucket PLACE ARG...: runs rclone, where "bucket:" is GCS if PLACE is gs, and else S3 in that region.
# public-gs and public-s3 use no credentials.
with_bucket() (
    export RCLONE_CONFIG=/dev/null RCLONE_CONFIG_BUCKET_ENV_AUTH=true RCLONE_CONFIG_BUCKET_NO_CHECK_BUCKET=true
    [[ $1 != public-* ]] || export RCLONE_CONFIG_BUCKET_ENV_AUTH=false RCLONE_CONFIG_BUCKET_ANONYMOUS=true
    if [[ ${1#public-} == gs ]]; then
        export RCLONE_CONFIG_BUCKET_TYPE="google cloud storage" RCLONE_CONFIG_BUCKET_BUCKET_POLICY_ONLY=true
    else
        export RCLONE_CONFIG_BUCKET_TYPE=s3 RCLONE_CONFIG_BUCKET_PROVIDER=AWS RCLONE_CONFIG_BUCKET_REGION=${1#public-s3}
    fi
    exec rclone "${@:2}"
)

# A new role takes up to a few minutes to reach the machine.
await_bucket() {
    local said deadline=$((SECONDS + 180))
    until said=$(with_bucket "$1" lsf --max-depth 1 --retries 1 --low-level-retries 2 "bucket:$2" 2>&1 >/dev/null); do
        ((SECONDS < deadline)) || fail "Cannot read the bucket $2: $said"
        sleep 3
    done
}

# changed_in_copy PLACE SOURCE TARGET NAME INPUTS: prints the files changed here that `copy_bucket` would replace.
changed_in_copy() {
    local since=$node/copied/$4 changed
    [[ $(cat "$since" 2>/dev/null) != "$5" ]] || return 0
    [[ -e $since ]] || since=${node%/*}
    changed=$(find -H "$3" -type f -cnewer "$since" -printf '/%P\n' 2>/dev/null)
    [[ $changed ]] || return 0
    need_rclone COPY
    await_bucket "$1" "$2"
    if [[ -f $3 ]]; then
        with_bucket "$1" cat "bucket:$2" | cmp -s - "$3" || echo "$3"
    else
        changed=$(with_bucket "$1" check --one-way --differ - --error - --files-from-raw - "bucket:$2" "$3" <<<"$changed") &&
            return
        [[ $changed ]] || fail "Cannot compare $3 with its bucket."
        while IFS= read -r changed; do printf '%s\n' "$3/$changed"; done <<<"$changed"
    fi
}

# copy_bucket PLACE SOURCE TARGET NAME INPUTS: one object becomes the target; a prefix fills it. Once for these inputs.
copy_bucket() {
    [[ $(cat "$node/copied/$4" 2>/dev/null) != "$5" ]] || return 0
    need_rclone COPY
    await_bucket "$1" "$2"
    make_root "${3%/*}/"
    if with_bucket "$1" lsjson --stat "bucket:$2" 2>/dev/null | grep -q '"IsDir": *false'; then
        local draft=$node/bucket.$$
        with_bucket "$1" copyto "bucket:$2" "$draft" || exit 1
        mv -f "$draft" "$3" 2>/dev/null || sudo -n mv -f "$draft" "$3" || exit 1
    else
        [[ $2 != */* || $(with_bucket "$1" lsf --max-depth 1 "bucket:$2" | head -n 1) ]] || fail "Nothing is at $2."
        make_root "$3"
        with_bucket "$1" copy "bucket:$2" "$3" || exit 1
    fi
    mkdir -p "$node/copied" && publish "$node/copied/$4" "$5"
}

is_mounted() {
    mountpoint -q "$1" 2>/dev/null
}

unmount_bucket() {
    fusermount3 -uz "$1" 2>/dev/null || fusermount -uz "$1" 2>/dev/null
}

# FUSE keeps out every other user, a container's root among them, unless root allows otherwise.
may_share_mounts() {
    ((UID == 0)) || grep -qsx user_allow_other /etc/fuse.conf ||
        sudo -n tee -a /etc/fuse.conf <<<$'\nuser_allow_other' >/dev/null 2>&1
}

# mount_bucket PLACE SOURCE TARGET CACHE_NAME RCLONE_OPTION...
mount_bucket() {
    is_mounted "$3" && return
    need_rclone MOUNT
    await_bucket "$1" "$2"
    unmount_bucket "$3" # a dead rclone leaves its mount behind
    make_root "$3"
    mkdir -p "$node/cache/$4" || exit 1
    # shellcheck disable=SC2046
    [[ ! -f $node/container/engine ]] || ! may_share_mounts || set -- "$@" $(shared_mount_options)
    (
        set -m
        with_bucket "$1" mount "bucket:$2" "$3" --cache-dir "$node/cache/$4" --dir-cache-time 10s "${@:5}" \
            </dev/null >"$node/cache/$4.log" 2>&1 &
        until is_mounted "$3"; do
            kill -0 $! 2>/dev/null || fail "Cannot mount $2 at $3: $(tail -n 5 "$node/cache/$4.log")"
            nap
        done
    ) || exit 1
}

# set_buckets MOUNTS COPIES: each is lines of calls. A mount that stays the same is not disturbed.
# The caller has waited for the uploads of those that go.
set_buckets() {
    local line
    if [[ -f $node/buckets ]]; then
        while IFS= read -r line; do
            [[ ! $line || $'\n'$1$'\n' == *$'\n'"$line"$'\n'* ]] && continue
            (eval "set -- $line" && unmount_bucket "$4" && rm -rf "${node:?}/cache/${5:?}")
        done <"$node/buckets"
    fi
    eval "$1" && eval "$2" && publish "$node/buckets" "$1"$'\n' && refresh_container
}

# A container that starts while a bucket is mounted holds that one mount for ever. One that starts over the bare
# folder sees each later one.
release_buckets() {
    local line
    local -a call
    [[ -s $node/buckets ]] || return 0
    while IFS= read -r line; do
        [[ $line ]] || continue
        eval "call=($line)"
        is_mounted "${call[3]}" && { await_uploads 600 || exit 1; }
        unmount_bucket "${call[3]}"
    done <"$node/buckets"
}

restore_buckets() {
    # shellcheck disable=SC1091
    [[ ! -s $node/buckets ]] || . "$node/buckets"
}

# Prints the files that a cached mount has not uploaded yet.
pending_uploads() {
    local scheme=s3
    ! grep -qs '^mount_bucket gs ' "$node/buckets" || scheme=gs
    {
        grep -rls '"Dirty": *true' "$node"/cache/*/vfsMeta
        # Just after a close, rclone empties the file's record to write it again. An old empty one is a crash's.
        find "$node"/cache/*/vfsMeta -type f -mmin -1 -exec grep -Ls '"Dirty": *false' {} + 2>/dev/null
    } | sort -u | sed "s|.*/vfsMeta/[^/]*/|$scheme://|"
}

# await_uploads SECONDS
await_uploads() {
    local pending deadline=$((SECONDS + $1))
    [[ -d $node/cache ]] || return 0
    while pending=$(pending_uploads) && [[ $pending ]]; do
        if ((SECONDS >= deadline)); then
            echo "Not uploaded after $1 seconds: ${pending//$'\n'/, }" >&2
            return 1
        fi
        nap
    done
    return 0
}

# unfinished_uploads SECONDS: prints those that are left after waiting.
unfinished_uploads() {
    await_uploads "$1" 2>/dev/null || pending_uploads
}
