# A pod's first process. It hands the image's variables on to logins, keeps sshd running, and ends the pod.
# It exits 0 only for autostop. What it prints before any other end is shown as the cause.
# It runs with -p, as every command that muster starts here does, so that bash does not read the image's BASH_ENV.
# shellcheck shell=bash
own=/.muster
key=$MUSTER_INIT_KEY port=$MUSTER_INIT_PORT links=$MUSTER_INIT_LINKS node=$MUSTER_INIT_NODE unheld=$MUSTER_INIT_UNHELD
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
        [[ $link && ! $HOME/$link -ef $own/home/$link ]] || continue
        { mkdir -p "$HOME/$link" && rmdir "$HOME/$link" && ln -s "$own/home/$link" "$HOME/$link"; } ||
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
        printf '#!%s -p\n%s exec %s "$@"\n' "$bash" "$accounts" "$own/ssh/bin/${program#bin/}" >$own/$program
    done
}

# Prints the shell of all logins, since sshd drops the variables. BASH_ENV counts once, as what it prints would
# spoil every command's output.
print_login() (
    # shellcheck source=/dev/null
    [[ ! $1 ]] || . "$1" </dev/null &>/dev/null
    if ! USER=$(id -un 2>/dev/null); then
        USER=muster
        eval "export ${accounts/=/=${LD_PRELOAD:+${LD_PRELOAD// /:}:}}"
    fi
    if [[ -d /usr/local/nvidia/lib64 ]]; then # where GKE mounts the driver, and leaves it to the image to look
        export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
        PATH=$PATH:/usr/local/nvidia/bin
    fi
    export HOME USER LOGNAME=$USER SHELL=$bash PATH=$own/bin:$PATH MUSTER_KEEPS_PATH=1 LANG=${LANG:-C.UTF-8}
    unset PWD OLDPWD SHLVL TERM BASH_ENV
    printf '#!%s\n%s\nexec %s "$@"\n' "$bash" "$(export -p)" "$bash"
)

# Scripts say sudo, which root's images seldom have.
print_sudo() {
    # shellcheck disable=SC2016
    printf '%s\n' "#!$bash" '[[ $1 != -[ugi] ]] || { echo "sudo $1 needs sudo in the image" >&2; exit 1; }' \
        'while [[ $1 == -* ]]; do shift; done' 'exec env -- "$@"'
}

write_sshd_settings() {
    echo "$key" >$own/authorized_keys
    printf '%s\n' "Port $port" "HostKey $own/host_key" "AuthorizedKeysFile $own/authorized_keys .ssh/authorized_keys" \
        'AuthenticationMethods publickey' 'Subsystem sftp internal-sftp' 'AcceptEnv LC_MUSTER_*' 'PidFile none' \
        'StrictModes no' 'MaxStartups 200' 'PerSourcePenalties no' 'PrintMotd no' 'PrintLastLog no' \
        'LogLevel ERROR' >$own/sshd_config
    ((UID)) || chmod 755 /var/empty
}

# signal_others SIGNAL: fails if this container has no other process. It may share its process ids with others.
signal_others() {
    local process others=()
    (($$ == 1)) && others=(-1)
    (($$ == 1)) || for process in /proc/[0-9]*; do
        [[ $process == /proc/$$ || ! $process/ns/mnt -ef /proc/self/ns/mnt ]] || others+=("${process#/proc/}")
    done
    kill "-$1" "${others[@]}" 2>/dev/null
}

# finish STATUS [SECONDS]: signals all at once, as a shutdown does, and waits while a job saves its work.
finish() {
    trap '' TERM USR1
    : >$own/ending
    SECONDS=0
    signal_others TERM
    while signal_others 0 && ((SECONDS < ${2:-1000000})); do sleep 0.05; done
    exit "$1"
}

# Until muster has configured the node, it holds nothing but GPUs, and nothing else would end it.
check_hold() {
    local held now
    compgen -G "$HOME/.muster/$node-*/env" >/dev/null && is_configured=1 && return
    printf -v now '%(%s)T' -1
    ! read -r held <$own/held || ((now - held < unheld)) || fail "No apply came back for it, so it gave its place up."
}

trap 'finish 143' TERM
trap 'finish 0 30' USR1
trap : USR2 # which only ends the wait below
bash=$(type -P bash) sshd='' is_configured=''
check_image
mkdir $own/bin || exit
make_home
write_accounts
print_login "$BASH_ENV" >$own/login
[[ -s $own/login ]] || print_login '' >$own/login # that file has ended the shell
((UID)) || type -P sudo >/dev/null || print_sudo >$own/bin/sudo
write_sshd_settings
chmod 755 $own/bin/* $own/sshd $own/login
printf '%(%s)T\n' -1 >$own/held
echo $$ >$own/pid
while true; do
    [[ $is_configured ]] || check_hold
    [[ ! -e $own/ready ]] || kill -0 "$sshd" 2>/dev/null || { $own/sshd -D -e -f $own/sshd_config & sshd=$!; }
    sleep 5 &
    wait $!
done
