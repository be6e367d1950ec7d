#!/usr/bin/env bash
# Runs scripts/slurm.sh on a real Slurm of two nodes, which are network namespaces of this machine. The job is warned
# of its time limit, saves and is requeued; it resumes; then scancel stops it and it saves again.
# Needs root, iproute2, slurmctld, slurmd, slurm-client and the dev extra. It takes some minutes.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [[ $$ != 1 ]]; then # all that it starts ends with it, and none of it sees this machine's network
  exec unshare --net --pid --fork --kill-child --mount-proc scripts/experiments/slurm_job.sh
fi

mount -t tmpfs none /run
mkdir -p /run/{munge,slurm/{state,node2,node3},ray,work}
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
export SLURM_CONF=/run/slurm/slurm.conf RAY_TMPDIR=/run/ray GLOO_SOCKET_IFNAME=eth0 HF_HUB_OFFLINE=1
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(10.77.0.1)
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=node2 NodeAddr=10.77.0.2
NodeName=node3 NodeAddr=10.77.0.3
PartitionName=all Nodes=ALL Default=YES
CONF
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf # slurmd insists on one; this one stays idle
ip link set lo up
ip link add switch up type bridge
ip address add 10.77.0.1/24 dev switch
slurmctld -D 2>/run/slurm/log &
for n in 2 3; do
  ip netns add node$n
  ip link add node$n up master switch type veth peer eth0 netns node$n
  ip -n node$n address add 10.77.0.$n/24 dev eth0
  ip -n node$n link set eth0 up
  ip -n node$n link set lo up
  ip netns exec node$n unshare --uts --mount \
    sh -c "hostname node$n && mount -t tmpfs none /run/ray && exec slurmd -D -N node$n" 2>>/run/slurm/log &
done

await() {
  local deadline=$((SECONDS + 400))
  until "$@"; do
    ((SECONDS < deadline)) || { tail -n 40 /run/slurm/log /run/work/log && exit 1; }
    sleep 1
  done
}
state_is() { [[ $(squeue --noheader --states=all --format=%T) =~ $1 ]]; }
saved=/run/work/run/checkpoints/latest_checkpointed_iteration.txt

mapfile -t overrides < <(python -c '
from pathlib import Path
from tests.support import models, runs

work = Path("/run/work")
values = {"trainer.total_training_steps": 10_000, "trainer.save_freq": 10_000, "actor.n_devices": 2}
print(*runs.as_arguments(runs.settings(work, models.save_model("llama", work / "model"), values)), sep="\n")')
job=$(sbatch --parsable --nodes=2 --time=60 --output=/run/work/log scripts/slurm.sh "${overrides[@]}")
await test -e /run/work/run/episodes/step_2.jsonl
echo "Listening on the first node:"
ip netns exec node2 ss --listening --tcp --numeric --processes | awk '!/slurmd/ { sub(/,pid.*/, ""); print $4, $6 }'

scontrol update "job=$job" TimeLimit=$(((SECONDS + 360) / 60)) # so that the warning is due
await state_is PENDING
echo "Requeued, with a checkpoint of step $(<$saved)"
scontrol update "job=$job" TimeLimit=60 StartTime=now
await test -e "/run/work/run/episodes/step_$(($(<$saved) + 2)).jsonl"
scancel --batch --signal=TERM "$job"
await state_is 'FAILED|CANCELLED|COMPLETED'
echo "Stopped with $(scontrol show job "$job" | grep -o 'ExitCode=[0-9]*'), and a checkpoint of step $(<$saved)"
grep -v '^step' /run/work/log | tail -n 40
