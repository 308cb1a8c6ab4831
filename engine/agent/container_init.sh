# A container's first process. It reaps orphans, as any bash does, and waits for input that never comes.
# At TERM it passes that on, and ends as soon as the others have.
# shellcheck shell=bash

# Sets $running to the other processes. A container may share the host's processes, and then knows its own by their mounts.
find_running() {
    local process stat word
    running=()
    for process in /proc/[0-9]*; do
        [[ " 1 $$ $PPID " != *" ${process#/proc/} "* ]] || continue
        [[ $$ == 1 || $process/ns/mnt -ef /proc/self/ns/mnt ]] || continue
        stat='' word=''
        read -r -d '' stat <"$process/stat"
        { read -r -d '' _ && read -r -d '' word; } <"$process/cmdline"
        # A person's shell ignores TERM, and has nothing to save.
        [[ ! $stat || ${stat##*) } == Z* || $word == --rcfile ]] || running+=("${process#/proc/}")
    done 2>/dev/null
}

stop() {
    trap '' TERM
    find_running
    kill "${running[@]}" 2>/dev/null
    while find_running && ((${#running[@]})); do sleep 0.1; done
    exit 0
}

trap stop TERM
while read -r _; do :; done
