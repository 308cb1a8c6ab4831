# A pod's first process. It hands the image's variables on to logins, keeps sshd running, and ends the pod.
# It exits 0 only for autostop. What it prints before any other end is shown as the cause.
# shellcheck shell=bash
own=/.muster
key=$MUSTER_INIT_KEY port=$MUSTER_INIT_PORT links=$MUSTER_INIT_LINKS
unheld=$MUSTER_INIT_UNHELD unconfigured=$MUSTER_INIT_UNCONFIGURED
unset "${!MUSTER_INIT@}"

fail() {
    echo "$1" >&2
    exit 1
}

check_image() {
    local program
    ((100 * BASH_VERSINFO[0] + BASH_VERSINFO[1] >= 402)) || fail "The image's bash is older than 4.2."
    for program in tar gzip head mkdir chmod sleep; do
        type -P $program >/dev/null || fail "The image has no $program on its PATH."
    done
    [[ $MACHTYPE != *musl* ]] || fail "The image has musl, as Alpine does, and muster's sshd needs glibc."
}

make_home() {
    local link
    [[ $HOME && $HOME != / && -d $HOME && -w $HOME ]] || HOME=$own/home
    mkdir -p "$HOME" || exit
    while IFS= read -r link; do
        [[ ! $link ]] || { mkdir -p "$HOME/$link" && rmdir "$HOME/$link" && ln -s "$own/volumes/$link" "$HOME/$link"; } ||
            fail "The image already has files at ~/$link, where a volume is to be."
    done <<<"$links"
}

# Whoever the user is, sshd and ssh know it as muster, through nss_wrapper. The image need have no account for it.
write_accounts() {
    local program
    printf '%s\n' "muster:x:$UID:${GROUPS[0]}::$HOME:$own/login" sshd:x:65533:65533::/var/empty:/bin/false >$own/passwd
    echo "muster:x:${GROUPS[0]}:" >$own/group
    accounts="LD_PRELOAD=$own/ssh/lib/libnss_wrapper.so NSS_WRAPPER_PASSWD=$own/passwd NSS_WRAPPER_GROUP=$own/group"
    for program in bin/ssh bin/scp bin/ssh-keygen sshd; do
        printf '#!%s\n%s exec %s "$@"\n' "$bash" "$accounts" "$own/ssh/bin/${program#bin/}" >$own/$program
    done
}

# sshd drops all variables, so each login's shell gets them again.
write_login() {
    (
        if ! USER=$(id -un 2>/dev/null); then
            USER=muster
            eval "export ${accounts/=/=${LD_PRELOAD:+${LD_PRELOAD// /:}:}}"
        fi
        # GKE mounts the driver there, and leaves it to the image to look.
        [[ ! -d /usr/local/nvidia/lib64 ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
            PATH=$PATH:/usr/local/nvidia/bin
        export HOME USER LOGNAME=$USER SHELL=$bash PATH=$own/bin:$PATH MUSTER_KEEPS_PATH=1 LANG=${LANG:-C.UTF-8}
        unset PWD OLDPWD SHLVL TERM
        printf '#!%s\n%s\nexec %s "$@"\n' "$bash" "$(export -p)" "$bash" >$own/login
    )
    # Scripts say sudo, which root's images seldom have. Its options are dropped.
    # shellcheck disable=SC2016
    ((UID)) || type -P sudo >/dev/null ||
        printf '#!%s\n%s\n' "$bash" '[[ $1 != -[ugi] ]] || { echo "sudo $1 needs sudo in the image" >&2; exit 1; }
            while [[ $1 == -* ]]; do shift; done; exec env -- "$@"' >$own/bin/sudo
}

write_sshd_settings() {
    echo "$key" >$own/authorized_keys
    printf '%s\n' "Port $port" "HostKey $own/host_key" "AuthorizedKeysFile $own/authorized_keys .ssh/authorized_keys" \
        'AuthenticationMethods publickey' 'Subsystem sftp internal-sftp' 'AcceptEnv LC_MUSTER_*' 'PidFile none' \
        'StrictModes no' 'MaxStartups 200' 'PerSourcePenalties no' 'PrintMotd no' 'PrintLastLog no' \
        'LogLevel ERROR' >$own/sshd_config
    ((UID)) || chmod 755 /var/empty
}

# finish STATUS [SECONDS]: signals all at once, as a shutdown does, and waits while a job saves its work.
finish() {
    trap '' TERM USR1
    : >$own/ending
    SECONDS=0
    # With the host's or the pod's process ids this is not process 1, and -1 would be more than this container.
    if (($$ == 1)) && kill -TERM -1 2>/dev/null; then
        while kill -0 -1 2>/dev/null && ((SECONDS < ${2:-1000000})); do sleep 0.05; done
    fi
    exit "$1"
}

keep_watch() {
    local held now
    if [[ ! -e $own/ready ]]; then
        printf -v now '%(%s)T' -1
        ! read -r held <$own/held || ((now - held < unheld)) || fail "No apply came back for it, so it gave its place up."
        return
    fi
    kill -0 "$sshd" 2>/dev/null || { $own/sshd -D -e -f $own/sshd_config & sshd=$!; }
    ! compgen -G "$HOME/.muster/*/*/env" >/dev/null || unconfigured=0
    ((unconfigured == 0 || SECONDS < unconfigured)) || finish 0 30
}

trap 'finish 143' TERM
trap 'finish 0 30' USR1
trap : USR2 # which only ends the wait below
bash=$(type -P bash) sshd=''
check_image
mkdir $own/bin || exit
make_home
write_accounts
write_login
write_sshd_settings
chmod 755 $own/bin/* $own/sshd $own/login
printf '%(%s)T\n' -1 >$own/held
echo $$ >$own/pid
while true; do
    keep_watch
    sleep 5 &
    wait $!
done
