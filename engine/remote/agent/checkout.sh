# A workdir that comes from git.

# check_out FOLDER URL REF BASIC_CREDENTIALS SSH_KEY MOUNT...: prints the commit.
# Files that git does not track stay, and so do the mounts, which are paths inside the folder.
check_out() {
    local commit wanted force=--force
    command -v git >/dev/null || fail "A workdir from git needs git on the node."
    mkdir -p "$1" && cd "$1" || exit 1
    if [[ -e $node/placed ]]; then # a borrowed host, where the folder may hold its owner's work
        [[ ! -e .git || $(git config muster.checkout) ]] || fail "$1 is a repository that muster did not make. Move it away."
        [[ $(git config muster.checkout) == 'done' ]] || force=--no-force
    fi
    git init -q . && git config remote.origin.url "$2" || exit 1
    git config muster.checkout >/dev/null || git config muster.checkout begun
    git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
    fetch_origin "$2" "$4" "$5" || fail "Cannot fetch $2. For a private repository, set GIT_TOKEN or GIT_SSH_KEY_PATH where you apply."
    for wanted in "origin/${3:-HEAD}" "$3"; do
        commit=$(git rev-parse -q --verify --end-of-options "$wanted^{commit}") && break
    done
    [[ $commit ]] || fail "$2 has no branch, tag or commit called $3."
    shift 5
    sparing_mounts "$force" "$commit" "$@" && git config muster.checkout 'done' && echo "$commit"
}

fetch_origin() (
    export GIT_TERMINAL_PROMPT=0 GIT_SSH_COMMAND='ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new'
    [[ ! $2 ]] || export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="http.$1.extraHeader" GIT_CONFIG_VALUE_0="Authorization: Basic $2"
    local fetching='git fetch -q --force --tags origin && git remote set-head origin -a'
    if [[ $3 ]]; then printf '%s\n' "$3" | ssh-agent bash -c "ssh-add -q - && $fetching"; else eval "$fetching"; fi >&2
)

# sparing_mounts FORCE COMMIT MOUNT...: they wait in .git, where a try that was cut off finds them again.
sparing_mounts() {
    local force=$1 commit=$2 mount status aside=.git/muster-mounts
    shift 2
    for mount in "$@"; do
        [[ -e $aside/$mount || ! -e $mount ]] || { mkdir -p "$(dirname "$aside/$mount")" && mv -- "$mount" "$aside/$mount"; } || exit 1
    done
    git checkout -q "$force" --detach "$commit"
    status=$?
    for mount in "$@"; do
        [[ ! -e $aside/$mount ]] || { rm -rf -- "$mount" && mkdir -p -- "$(dirname -- "$mount")" && mv -- "$aside/$mount" "$mount"; } || exit 1
    done
    return "$status"
}
