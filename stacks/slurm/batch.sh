#!/bin/bash
# batch.sh HOME FOLDER TOKEN SAVE_SECONDS: muster's allocation. It takes its order, and runs host.sh on every node.
# All that is to outlive a client must descend from here, since Slurm ends the rest with the step that began it.
# shellcheck disable=SC2016
home=$1 folder=$2
order=$home/.muster/orders/${folder##*/}

# A client that is still sending files keeps `visited` fresh. Without one, nothing will ever come.
take_order() {
    until [[ -d $order.taken ]] || mv -T "$order" "$order.taken" 2>/dev/null; do
        if ((SECONDS < 10)); then sleep 0.05; else sleep 1; fi
        ls "${order%/*}" >/dev/null # which has NFS look again
        ((SECONDS < 300)) || [[ $(find "${order%/*}/visited" -mmin -5 2>/dev/null) ]] || return
    done
}

# ssh reads the account's ~/.ssh whatever $HOME is, so scripts get one that knows their peers.
make_programs() {
    local name path
    mkdir -p "$folder/bin"
    for name in srun squeue scontrol scancel sinfo; do ln -sf "$(command -v $name)" "$folder/bin/$name"; done
    printf '%s\n' "Include \"$home/.ssh/config\" \"$HOME/.ssh/config\" /etc/ssh/ssh_config" >"$folder/ssh_config"
    for name in ssh scp sftp; do
        path=$(command -v $name) || continue
        printf '#!/bin/bash\nexec %q -F %q "$@"\n' "$path" "$folder/ssh_config" >"$folder/bin/$name"
        chmod +x "$folder/bin/$name"
    done
}

# Writes the script with which a node ends the allocation. Only another node than this needs Slurm for that.
write_halt() {
    printf 'touch %q\n' "$folder/halted"
    printf 'if [[ $SLURMD_NODENAME == %q ]]; then kill -USR1 %d; ' "$SLURMD_NODENAME" $$
    printf 'else %q --batch --signal=USR1 %d; fi\n' "$folder/bin/scancel" "$SLURM_JOB_ID"
}

# Exits as the last script did, for sacct and for --mail-type.
exit_as_job() {
    local step last='' code failure=0
    [[ ! -e $folder/ends ]] || while read -r _ _ step _ code _; do
        [[ $step == "$last" ]] || failure=0 last=$step
        ((failure)) || failure=$code
    done <"$folder/ends"
    exit "$failure"
}

[[ $(cat "$folder/token") == "$3" ]] || { echo "muster: another submission has taken this one's place." && exit 1; }
take_order || { echo "muster: the apply that asked for these nodes never sent their files." && exit 1; }
make_programs
write_halt >"$folder/halt"
unset SLURM_TIME_FORMAT SLURM_JWT
for name in "${!SLURM_@}"; do printf 'export %s=%q\n' "$name" "${!name}"; done >"$folder/variables"

trap 'kill -USR1 $!' USR1 # srun passes it on
trap : TERM
# One task on each node, which holds all that the job has there. The user's own srun overlaps with it.
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES SLURM_NTASKS SLURM_NPROCS
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap --whole \
    --cpu-bind=none --mpi=none --kill-on-bad-exit=1 --wait=0 --export=ALL --job-name=muster \
    bash "$folder/host.sh" "$home" "$folder" "$4" &
while kill -0 $! 2>/dev/null; do wait $!; done
[[ -e $folder/halted ]] || exit 1
exit_as_job
