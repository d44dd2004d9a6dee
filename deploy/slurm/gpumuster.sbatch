#!/usr/bin/env bash
# A gpumuster cluster in a SLURM job. Submit it with gpumuster on the PATH, in a folder that the nodes share.
#
#   sbatch gpumuster.sbatch                   # Serves until scancel. Use gm.connect("gpumuster-JOBID.json").
#   sbatch gpumuster.sbatch python main.py    # Runs this, in which gm.connect() finds the cluster, and then ends.
#
# Options on the sbatch line replace those below, and GPUMUSTER_* variables are passed on.
#SBATCH --job-name=gpumuster
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
set -euo pipefail

connection=$(realpath -m "${GPUMUSTER_CONNECTION_FILE:-gpumuster-$SLURM_JOB_ID.json}")
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=${GPUMUSTER_HOST:-$(scontrol show node "$first" | grep -o 'NodeAddr=[^ ]*' | cut -d = -f 2)}
unset GPUMUSTER_HOST GPUMUSTER_URL GPUMUSTER_CONNECTION_FILE

on_each_node() {
    [ "$SLURM_NODEID" = 0 ] || exec gpumuster join "$1" --wait 600
    # A free port and a folder of its own, since another job may have this node too.
    state=$(mktemp --directory)
    trap 'trap "" TERM; wait; rm -rf "$state"' EXIT  # A second signal would cut the wait short.
    gpumuster serve --host "$2" --port 0 --state-dir "$state" --connection-file "$1" &
    trap 'kill $! 2> /dev/null; exit 0' TERM
    wait $!
    exit 1  # Without it the other nodes would wait for its return.
}
export -f on_each_node

srun --overlap --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    --wait 0 --kill-on-bad-exit=1 bash -c 'on_each_node "$@"' - "$connection" "$address" &
cluster=$!
trap 'scancel --quiet --signal TERM "$SLURM_JOB_ID"; wait $cluster || true; rm -f "$connection"' EXIT
trap 'exit 143' TERM

export GPUMUSTER_URL=$connection
living_nodes() { gpumuster topology --json 2> /dev/null | grep -o '"alive":true' | wc -l; }
until [ "$(living_nodes)" -ge "$SLURM_JOB_NUM_NODES" ]; do
    kill -0 $cluster 2> /dev/null && [ $SECONDS -lt 900 ] || { echo "The cluster did not start." >&2; exit 1; }
    sleep 1
done
echo "Ready. Use gm.connect(\"$connection\")."

if [ $# -gt 0 ]; then "$@"; else wait $cluster; fi
