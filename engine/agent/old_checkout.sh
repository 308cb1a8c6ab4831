# A workdir that comes from git.

# fetch_commit FOLDER URL REF BASIC_CREDENTIALS SSH_KEY: prints the commit.
fetch_commit() {
    local wanted
    command -v git >/dev/null || fail "A workdir from git needs git on the node."
    mkdir -p "$1" && cd "$1" || exit 1
    if [[ -e $node/placed ]]; then # a static host, where the folder may hold its owner's work
        [[ ! -e .git || $(git config muster.checkout) ]] || fail "$1 is a repository that muster did not make. Move it away."
    fi
    git init -q . && git config remote.origin.url "$2" || exit 1
    git config muster.checkout >/dev/null || git config muster.checkout begun
    git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
    fetch_origin "$2" "$4" "$5" || fail "Cannot fetch $2. For a private repository, set GIT_TOKEN or GIT_SSH_KEY_PATH where you apply."
    for wanted in "origin/${3:-HEAD}" "$3"; do
        git rev-parse -q --verify --end-of-options "$wanted^{commit}" && return
    done
    fail "$2 has no branch, tag or commit called $3."
}

# compare_with_commit FOLDER COMMIT: prints the commit's files, an empty item, and the files that checking it out replaces.
compare_with_commit() {
    cd "$1" && [[ -e .git && $(git config muster.checkout) && $(git rev-parse -q --verify "$2") ]] || return 0
    local -x GIT_INDEX_FILE=$node/index.$BASHPID
    trap 'rm -f "$node/index.$BASHPID"' EXIT
    git read-tree "$2" && git ls-files -z && printf '\0' &&
        git -c core.fileMode=false -c diff.autoRefreshIndex=true diff --name-only --diff-filter=MT --ignore-submodules -z &&
        files_in_the_way
}

# Prints the files that lie where git's index has a folder, and those in a folder where it has a file.
files_in_the_way() {
    local name
    git ls-files -z --killed || return
    git diff --name-only --diff-filter=D --ignore-submodules -z | while IFS= read -r -d '' name; do
        [[ ! -d $name || -L $name ]] || find "./$name" ! -type d -print0 | cut -zc 3-
    done
}

# check_out FOLDER COMMIT SPARED MOUNT...: SPARED is quoted paths, which stay though the commit lacks them.
# Files that git does not track stay too, and so do the mounts, which are paths inside the folder.
check_out() {
    cd "$1" || exit 1
    git rev-parse -q --verify HEAD >/dev/null && git reset -q # what was only staged would go
    eval "git update-index --force-remove -- $3" && sparing_mounts "$2" "${@:4}" && git config muster.checkout 'done'
}

fetch_origin() (
    export GIT_TERMINAL_PROMPT=0 GIT_SSH_COMMAND='ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new'
    [[ ! $2 ]] || export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="http.$1.extraHeader" GIT_CONFIG_VALUE_0="Authorization: Basic $2"
    local fetching='git fetch -q --force --tags origin && git remote set-head origin -a'
    if [[ $3 ]]; then printf '%s\n' "$3" | ssh-agent bash -c "ssh-add -q - && $fetching"; else eval "$fetching"; fi >&2
)

# sparing_mounts COMMIT MOUNT...: they wait in .git, where a try that was cut off finds them again.
sparing_mounts() {
    local commit=$1 mount status aside=.git/muster-mounts
    shift
    for mount in "$@"; do
        [[ -e $aside/$mount || ! -e $mount ]] || { mkdir -p "$(dirname "$aside/$mount")" && mv -- "$mount" "$aside/$mount"; } || exit 1
    done
    git checkout -q --force --detach "$commit"
    status=$?
    for mount in "$@"; do
        [[ ! -e $aside/$mount ]] || { rm -rf -- "$mount" && mkdir -p -- "$(dirname -- "$mount")" && mv -- "$aside/$mount" "$mount"; } || exit 1
    done
    return "$status"
}
