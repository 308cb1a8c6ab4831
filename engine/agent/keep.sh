# keep.sh ADDRESS [DESCRIPTOR]: runs the agent, and again when it is killed, so that gangs and autostop stay watched.
agent=${0%/*}
unset MUSTER_STEP LC_MUSTER_STEP # or it would be ended with a step
: >>"$agent/log" && exec 2>>"$agent/log"
for ((quick_ends = 0; quick_ends < 10; quick_ends++)); do
    SECONDS=0
    # The buffers of a transfer are used again, and not faulted in anew. The agent gives them back afterwards.
    MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=4194304 MALLOC_TRIM_THRESHOLD_=67108864 \
        "$agent/muster-agent" -I -S -X utf8 "$agent/start.py" resident.serve "$@" &
    [[ ! $2 ]] || eval "exec $2>&-"
    set -- "$1"
    wait $! && exit
    ((SECONDS < 5)) || quick_ends=0
    [[ -e $0 ]] && sleep 1 || exit
done
