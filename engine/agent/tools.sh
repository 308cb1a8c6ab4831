# conda, uv, pip and python, for scripts that assume them. It runs where scripts do, which may be without Python.
# tools.py stores it as $tools/provide.hook, with variables in place of the line "settings".
# Every login reads the hooks in $tools before the user's own files, so those still win. Each tool leaves its own hook.
# shellcheck shell=bash disable=SC1090,SC2016,SC2034,SC2154

# Read by a login, it puts links to itself on PATH, each of which provides its tool at the first call:
#   behind  comes last, and so is reached only for what is missing. It joins after the profiles, which may look for a tool
#   ahead   comes before the distribution's Python, if that takes no packages
#   system  is reached only by `uv pip install --system`, which passes over a venv
if [[ $0 != "${BASH_SOURCE[0]}" ]]; then
    export MUSTER_TOOLS=${BASH_SOURCE[0]%/*}
    if [[ ! $MUSTER_TOOLS/behind -nt ${BASH_SOURCE[0]} ]] && mkdir -p "$MUSTER_TOOLS"/{ahead,system,behind}; then
        for muster_link in {ahead,behind}/{python3,pip,pip3} system/python3 behind/{python,uv,uvx,conda}; do
            ln -s ../provide.hook "$MUSTER_TOOLS/$muster_link"
        done
        touch "$MUSTER_TOOLS/behind"
    fi
    hash python python3 pip
    muster_marks=(/usr/lib/python3*/EXTERNALLY-MANAGED)
    if [[ -e $MUSTER_TOOLS/python.hook ]] || [[ ${BASH_CMDS[python3]-} -ef /usr/bin/python3 &&
        ${BASH_CMDS[python3]} =~ ^(/usr)?/bin/ && ${BASH_CMDS[python]-/bin/}${BASH_CMDS[pip]-/bin/} =~ ^((/usr)?/bin/[a-z]*){2}$ &&
        (-e ${muster_marks[0]} || ! -w /usr/local/bin || ! ${BASH_CMDS[pip]-}) ]]; then
        PATH=$MUSTER_TOOLS/venv/bin:$MUSTER_TOOLS/ahead:$MUSTER_TOOLS/system:$PATH muster_path_end=:$MUSTER_TOOLS/behind
    else
        muster_path_end=:$MUSTER_TOOLS/venv/bin:$MUSTER_TOOLS/behind:$MUSTER_TOOLS/system
    fi
    return
fi
# Called by a link, or by a user's link to one. Another bash does the work, so that the caller's variables stay as they are.
if [[ ${0##*/} != provide.hook ]]; then
    muster_link=$0
    until [[ ${muster_link%/*}/../provide.hook -ef $0 ]]; do
        muster_link=$(cd "${muster_link%/*}/" && next=$(readlink "${muster_link##*/}") && cd "$(dirname "$next")" &&
            echo "$PWD/${next##*/}") || { echo "muster: $0 must be a link to what \`command -v\` prints." >&2 && exit 127; }
    done
    muster_program=$("$BASH" "${muster_link%/*/*}/provide.hook" locate "${muster_link#"${muster_link%/*/*}/"}") ||
        { echo "muster: Cannot provide ${muster_link##*/}." >&2 && exit 127; }
    [[ ${muster_link%/*} != */system ]] || export MUSTER_AS_SYSTEM=1
    exec "$muster_program" "$@"
fi
set +aeu +o pipefail # the caller may export SHELLOPTS
# settings
tools=${0%/*} is_nested=$MUSTER_PROVIDING
export MUSTER_PROVIDING=1
venv=$tools/venv channel=${MUSTER_CONDA_CHANNEL:-conda-forge}

complain() { echo "muster: $*" >&2 && false; }

# Prints where a program is on PATH, passing over links to this file.
real() {
    local IFS=$'\n' path
    for path in $(type -aP "$1"); do [[ $path -ef $0 ]] || { echo "$path" && return; }; done
    false
}

has() { real "$1" >/dev/null; }

# Where the two differ, `python` is the one that an image provides.
usual_python() { if has python && [[ $(python --version 2>&1) == "Python 3"* ]]; then echo python; else echo python3; fi; }

pip_can_install() {
    has pip && "$(usual_python)" -c '
import os, sys, sysconfig
is_managed = sys.prefix == sys.base_prefix and os.path.exists(sysconfig.get_path("stdlib") + "/EXTERNALLY-MANAGED")
is_refused = is_managed and not os.environ.get("PIP_BREAK_SYSTEM_PACKAGES")
sys.exit(is_refused or not os.access(sysconfig.get_path("scripts"), os.W_OK))' 2>/dev/null
}

# Prints the base of a conda that is there, though no login sets it up.
idle_conda() {
    local base
    for base in "$(conda info --base 2>/dev/null)" {~,/opt,/usr/local}/{conda,miniconda3,miniconda,miniforge3,anaconda3}; do
        [[ $base && -r $base/etc/profile.d/conda.sh && -x $base/bin/conda ]] && echo "$base" && return
    done
}

lacks() {
    case $1 in
    conda) [[ $conda_kind != function && $(type -t conda) != function ]] ;;
    pip) if [[ -e $tools/python.hook ]]; then [[ ! -e $venv/bin/pip3 ]]; else ! pip_can_install; fi ;;
    venv) [[ ! -e $tools/python.hook ]] && ! pip_can_install ;;
    system) [[ ! -e $tools/python.hook ]] || ! compgen -G "$venv/lib/*/site-packages/as-system.pth" >/dev/null ;;
    *) ! has "$1" ;;
    esac
}

needs_download() {
    case $1 in
    conda) ! idle_conda ;;
    uv) true ;;
    pip) ! "$(usual_python)" -c 'import pip' && ! "$(usual_python)" -c 'import ensurepip' ;;
    *) ! has "$(usual_python)" ;;
    esac &>/dev/null
}

fetch_installer() {
    [[ ! -x ${tools%/*}/installer/bin/micromamba ]] || return 0
    [[ ! $is_local || $MUSTER_CONDA_CHANNEL ]] ||
        complain "Local nodes download nothing unless MUSTER_CONDA_CHANNEL, in envs, names a conda channel." || return
    [[ -x $agent_python ]] || agent_python=$(type -P python3) ||
        complain "This container has no Python to download with. Use the tool in setup itself, as in \`uv --version\`." || return
    "$agent_python" -I -S -c "$fetcher" "${tools%/*}/installer" "$channel_host"
}

# add_packages FOLDER PACKAGE...: the installer gets a home of its own, since it leaves files in one.
add_packages() {
    local prefix=$tools/$1 installer=${tools%/*}/installer home=$tools/downloads trusted=() status
    [[ $MUSTER_CLUSTER || ! $MUSTER_TOOLS ]] || return 1 # a profile is only looking for what it can set up
    fetch_installer && rm -rf "$prefix" && mkdir -p "$home" || return 1
    [[ -e /etc/ssl/certs/ca-certificates.crt || ! -s $installer/authorities.pem ]] || trusted=(--ssl-verify "$installer/authorities.pem")
    HOME=$home XDG_CACHE_HOME=$home CONDA_PKGS_DIRS=$home/packages CONDA_CHANNELS=${channel%/} "$installer/bin/micromamba" \
        create --yes --quiet --no-rc --no-pyc "${trusted[@]}" --root-prefix "$home/root" --prefix "$prefix" "${@:2}"
    status=$?
    rm -rf "$home"
    return "$status"
}

add_hook() { printf %s "$2" >"$tools/draft" && mv -f "$tools/draft" "$tools/$1.hook" && eval "$2"; }

add_conda() {
    local base hook
    if ! base=$(idle_conda); then
        base=$tools/conda
        add_packages conda conda pip python=3.12 || return 1
        printf 'channels: ["%s"]\nregister_envs: false\n' "${channel%/}" >"$base/.condarc"
    fi
    hook=". $(printf %q "$base/etc/profile.d/conda.sh")"
    # Its base is active, as on SkyPilot's nodes, unless that would hide a Python that already takes packages.
    [[ -e $tools/python.hook || ! -w $base ]] || pip_can_install || hook+=$'\nconda activate base'
    add_hook conda "$hook"
}

# A venv that still sees the image's packages. VIRTUAL_ENV stays unset, or uv would prefer it to an active conda env.
add_python() {
    local base script
    base=$(usual_python)
    if needs_download "$1"; then
        base=$tools/python/bin/python3
        add_packages python pip python=3.12 && rm -rf "$venv" || return 1
    fi
    if [[ ! -e $tools/python.hook || ! -d $venv ]]; then
        "$base" -m venv --clear --without-pip --system-site-packages "$venv" || return 1
        # The image's Python may be a venv itself, whose packages are not the system's.
        "$base" -c 'import site, sys; sys.prefix == sys.base_prefix or print(*site.getsitepackages(), sep="\n")' \
            >"$(echo "$venv"/lib/python3*/site-packages)/image.pth" || return 1
    fi
    set -- "$1" "$venv"/lib/python3*/site-packages
    rm -f "$2/pip.py" && printf '%s\n' "$as_system" >"$2/as-system.pth" || return 1
    if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
        if [[ $1 == pip ]]; then "$venv/bin/python" -m ensurepip --default-pip; else printf %s "$absent_pip" >"$2/pip.py"; fi || return 1
    fi
    [[ $1 != pip ]] || for script in "$venv"/bin/{pip,pip3}; do
        [[ -e $script ]] || printf '#!/usr/bin/env bash\nexec %q -m pip "$@"\n' "$venv/bin/python" >"$script"
        chmod +x "$script" || return 1
    done
    add_hook python "PATH=$(printf %q "$venv/bin"):\$PATH"
}

# provide TOOL: one at a time, and after the hooks, which may have come since the caller's login.
provide() {
    local hook
    flock 9 2>/dev/null
    for hook in "$tools"/{conda,python,uv}.hook; do [[ ! -e $hook ]] || . "$hook"; done
    lacks "$1" || return 0
    case $1 in
    conda) add_conda ;;
    uv) add_packages uv uv && add_hook uv "PATH=\$PATH:$(printf %q "$tools/uv/bin")" ;;
    *) add_python "$1" ;;
    esac
} 9>>"$tools/lock" >&2 </dev/null

# Prints those of the tools that would not work, and whether one needs a download.
list_lacking() {
    local tool lacking='' download=''
    for tool; do lacks "$tool" && lacking+="$tool " && needs_download "$tool" && download=yes; done
    printf '\0%s' "$lacking" "$download"
}

# One that fails keeps no other away. Its links go, so that a script which looks for it does without.
provide_all() {
    local tool status=0
    for tool; do provide "$tool" || { status=1 && rm -f "$tools/behind/$tool"{,x}; }; done
    return "$status"
}

# locate FOLDER/NAME: prints the program that a link stands for. No venv of the user's becomes the base of muster's.
locate() {
    set -- "${1%/*}" "${1#*/}"
    [[ ! $is_nested ]] || { real "$2"; return; } # the lock may be held by what called the link
    [[ $1 != behind ]] || ! real "$2" || return 0
    [[ ! $VIRTUAL_ENV ]] || PATH=${PATH//"$VIRTUAL_ENV/bin:"/}
    case $1/$2 in
    system/*) provide system && echo "$venv/bin/python3" ;;
    */conda) provide conda && echo "$CONDA_EXE" ;;
    ahead/python3) provide venv; real "$2" ;;
    */pip3 | */uvx) provide "${2%?}"; real "$2" ;;
    *) provide "$2"; real "$2" ;;
    esac
}

PATH=:$PATH:
for links in ahead behind system; do PATH=${PATH//":$tools/$links:"/:}; done
PATH=${PATH#:} PATH=${PATH%:}
"$@"
