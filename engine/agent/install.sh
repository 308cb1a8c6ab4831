# install.sh FOLDER: finds the agent an interpreter, and moves this draft of it to FOLDER.
# The link to the interpreter has a name of its own, so that a job's `pkill python` passes it by.
draft=${0%/*} own_python=${1%/*}/python
trap 'rm -rf "$draft"; echo "muster-agent: ${outcome:-failed}"' EXIT
imports='import dataclasses, hashlib, json, os, socket, subprocess, sys, tarfile, zlib'
if [[ -f $draft/python.tar ]]; then
    mkdir "$draft/python" && tar -xf "$draft/python.tar" -C "$draft/python" && rm "$draft/python.tar" || exit
    # One that works stays: another login may just have sent it, and be using it.
    [[ ! -e $own_python ]] || "$own_python/bin/python3" -I -S -c "$imports" 2>/dev/null || rm -rf "$own_python"
    { mv "$draft/python" "${own_python%/*}" 2>/dev/null || [[ -d $own_python ]]; } && was_sent=1 || exit
fi
trial=$imports'
assert sys.version_info >= (3, 8)
os.symlink(os.path.realpath(sys.executable), sys.argv[1])'
for python in "$own_python/bin/python3" /usr/bin/python3 /usr/bin/python3.{?,??} /usr/local/bin/python3; do
    [[ -x $python ]] || continue
    "$python" -I -S -c "$trial" "$draft/muster-agent" 2>/dev/null || continue
    # The link goes last, since it tells a login that the agent is whole.
    mkdir -p "$1" && mv -f "$draft"/*.* "$1" && mv -f "$draft/muster-agent" "$1" && outcome=installed
    exit
done
[[ $was_sent ]] || outcome="no Python for $(uname -m)"
"$own_python/bin/python3" -I -S -c "$trial" "$draft/muster-agent" # for its complaint
