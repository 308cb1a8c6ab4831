# conda, uv, pip and python, for scripts that assume them. All of it lies in $node/tools, and each part ends by
# leaving a hook there, which every login reads before the user's own files, so that those still win.

# execute_function ENVIRONMENT FUNCTION ARG...: runs one of the agent's functions where scripts run, and with their login.
execute_function() {
    execute "unalias -a"$'\n'"$(declare -f && printf 'node=%q\n' "$(scripts_node)" && printf '%q ' "${@:2}")" "$1"
}

execute_function_abandoned() {
    execute_abandoned
}

# install_tools ENVIRONMENT INSTALLER_URL SHA256 NAME...: the host downloads, since many containers cannot.
install_tools() {
    local unfetched=0 environment=$1
    shift
    if [[ $1 ]]; then
        (fetch_installer "$1" "$2") || unfetched=1
        share_with_scripts "$node"/installer/{bin/micromamba,authorities.pem}
    fi
    shift 2
    execute_function "$environment" add_tools "$@" && return "$unfetched"
}

install_tools_abandoned() {
    execute_abandoned
}

fetch_installer() {
    local folder=$node/installer
    [[ ! -x $folder/bin/micromamba ]] || return 0
    # A rehearsal stays on this machine, unless its spec names a channel.
    [[ ! $MUSTER_LOCAL_NODE ]] || grep -q '^export MUSTER_CONDA_CHANNEL=' "$node/env" - <<<"$environment" ||
        fail "Local nodes download nothing unless MUSTER_CONDA_CHANNEL, in envs, names a conda channel."
    [[ $2 ]] || fail "muster installs tools only on Linux, for x86-64 and Arm."
    rm -rf "$folder.new" && mkdir "$folder.new" && cd "$folder.new" || exit 1
    eval "$(grep -ihE '^export (https?|no)_proxy=' "$node/env" - <<<"$environment")"
    if command -v curl >/dev/null; then
        curl -fsSL --connect-timeout 20 --max-time 600 --retry 2 -o package --url "$1"
    else
        wget -q --timeout 20 --tries 3 -O package -- "$1"
    fi || fail "micromamba could not be downloaded."
    [[ $(sha256sum package) == "$2 "* ]] || fail "The channel's micromamba is not the one that muster knows."
    # Ubuntu's images have Python, and may have no bzip2.
    tar -xjf package bin/micromamba 2>/dev/null || python3 -m tarfile -e package . || exit 1
    cat /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt >authorities.pem 2>/dev/null
    rm -rf package "$folder" && mv "$folder.new" "$folder"
}

tools_channel() {
    local channel=${MUSTER_CONDA_CHANNEL:-conda-forge}
    echo "${channel%/}"
}

# lacking_tools NAME...: prints those that would not work, the platform, and the channel if one needs a download.
lacking_tools() {
    local name lacking='' channel=''
    for name in "$@"; do
        lacks_tool "$name" || continue
        lacking+="$name "
        case $name in
        conda) idle_conda ;;
        uv) false ;;
        pip) python_with_pip ;;
        *) command -v "$(usual_python)" ;;
        esac >/dev/null || channel=$(tools_channel)
    done
    printf '\0%s' "$lacking" "${OSTYPE%-gnu}-${HOSTTYPE#x86_}" "$channel"
}

lacks_tool() {
    case $1 in
    conda) [[ $(type -t conda) != function ]] ;;
    pip) if [[ -e $node/tools/python.hook ]]; then [[ ! -e $node/tools/venv/bin/pip3 ]]; else ! pip_can_install; fi ;;
    *) ! command -v "$1" >/dev/null ;;
    esac
}

# Where the two differ, `python` is the one that an image provides.
usual_python() {
    if [[ $(python --version 2>&1) == "Python 3"* ]]; then echo python; else echo python3; fi
}

pip_can_install() {
    command -v pip >/dev/null && "$(usual_python)" -c '
import os, sys, sysconfig
is_managed = sys.prefix == sys.base_prefix and os.path.exists(sysconfig.get_path("stdlib") + "/EXTERNALLY-MANAGED")
is_refused = is_managed and not os.environ.get("PIP_BREAK_SYSTEM_PACKAGES")
sys.exit(is_refused or not os.access(sysconfig.get_path("scripts"), os.W_OK))' 2>/dev/null
}

python_with_pip() {
    "$(usual_python)" -c 'import pip' 2>/dev/null || "$(usual_python)" -c 'import ensurepip' 2>/dev/null
}

# Prints the base of a conda that is there, though no login sets it up.
idle_conda() {
    local base
    for base in "$(conda info --base 2>/dev/null)" {~,/opt,/usr/local}/{conda,miniconda3,miniconda,miniforge3,anaconda3}; do
        [[ $base && -r $base/etc/profile.d/conda.sh && -x $base/bin/conda ]] && echo "$base" && return
    done
    return 1
}

# add_tools NAME...: one that fails does not keep the others away.
add_tools() {
    local tools=$node/tools name status=0
    mkdir -p "$tools" || exit 1
    for name in "$@"; do
        lacks_tool "$name" || continue
        case $name in
        conda) add_conda ;;
        uv) add_packages uv uv && add_hook uv "PATH=\$PATH:$(printf %q "$tools/uv/bin")" ;;
        *) add_python "$name" ;;
        esac || status=1
    done
    rm -rf "$tools/downloads"
    return "$status"
}

add_hook() {
    publish "$tools/$1.hook" "$2" && eval "$2"
}

# add_packages FOLDER PACKAGE...: the installer gets a home of its own, since it leaves files in one.
add_packages() {
    local prefix=$tools/$1 installer=$node/installer trusted=()
    shift
    [[ -x $installer/bin/micromamba ]] && rm -rf "$prefix" && mkdir -p "$tools/downloads" || return 1
    [[ -e /etc/ssl/certs/ca-certificates.crt || ! -s $installer/authorities.pem ]] || trusted=(--ssl-verify "$installer/authorities.pem")
    HOME=$tools/downloads XDG_CACHE_HOME=$tools/downloads CONDA_PKGS_DIRS=$tools/downloads/packages \
        "$installer/bin/micromamba" create --yes --quiet --no-rc --no-pyc "${trusted[@]}" \
        --root-prefix "$tools/downloads/root" --prefix "$prefix" --override-channels --channel "$(tools_channel)" "$@" >&2
}

add_conda() {
    local base hook
    if ! base=$(idle_conda); then
        base=$tools/conda
        add_packages conda conda pip python=3.12 || return 1
        printf 'channels: ["%s"]\nregister_envs: false\n' "$(tools_channel)" >"$base/.condarc"
    fi
    hook=". $(printf %q "$base/etc/profile.d/conda.sh")"
    # Its base is active, as on SkyPilot's nodes, unless that would hide a Python that already takes packages.
    [[ -e $tools/python.hook || ! -w $base ]] || pip_can_install || hook+=$'\nconda activate base'
    add_hook conda "$hook"
}

# A venv that still sees the image's packages. VIRTUAL_ENV stays unset, or uv would prefer it to an active conda env.
add_python() {
    local venv=$tools/venv base script
    base=$(usual_python)
    if ! command -v "$base" >/dev/null || { [[ $1 == pip ]] && ! python_with_pip; }; then
        base=$tools/python/bin/python3
        add_packages python pip python=3.12 && rm -rf "$venv" || return 1
    fi
    if [[ ! -e $tools/python.hook || ! -d $venv ]]; then
        "$base" -m venv --clear --without-pip --system-site-packages "$venv" >&2 || return 1
        # The image's Python may be a venv itself, whose packages are not the system's.
        "$base" -c 'import site, sys; sys.prefix == sys.base_prefix or print(*site.getsitepackages(), sep="\n")' \
            >"$(echo "$venv"/lib/python3*/site-packages)/image.pth" || return 1
    fi
    if [[ $1 == pip ]]; then
        "$venv/bin/python" -c 'import pip' 2>/dev/null || "$venv/bin/python" -m ensurepip --default-pip >&2 || return 1
        for script in "$venv"/bin/{pip,pip3}; do
            [[ -e $script ]] || printf '#!/usr/bin/env bash\nexec %q -m pip "$@"\n' "$venv/bin/python" >"$script"
            chmod +x "$script" || return 1
        done
    fi
    add_hook python "PATH=$(printf %q "$venv/bin"):\$PATH"
}
