#!/bin/sh
# Run a command beside a Slurm with two nodes: [PREEMPT_MODE=CANCEL] slurm.sh EMPTY_FOLDER COMMAND...
# A job in the partition `urgent` preempts the others.
# It lives in namespaces of its own, so nothing listens outside and nothing outlives the command.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --pid --fork --kill-child --mount-proc sh "$0" "$@"
fi
home=$1
shift

ip link set lo up
# Without a second address, Slurm cannot resolve 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

mkdir -p "$home/etc" "$home/state" "$home/spool/one" "$home/spool/two"
echo CgroupPlugin=cgroup/v1 >"$home/etc/cgroup.conf"
# Slurm schedules a GPU if it is given any device file for it. A job that knows of one which torch cannot use stops.
# So, unless TELL_OF_GPUS is set, jobs are not told, and take the CPU.
printf '#!/bin/sh\n' >"$home/prolog"
[ -n "${TELL_OF_GPUS:-}" ] || printf 'echo unset %s\n' SLURM_JOB_GPUS SLURM_STEP_GPUS >>"$home/prolog"
echo 'echo export CUDA_VISIBLE_DEVICES=-1' >>"$home/prolog"
chmod +x "$home/prolog"
echo "Name=gpu File=/dev/zero
Name=gpu File=/dev/full" >"$home/etc/gres.conf"
cat >"$home/etc/slurm.conf" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$home/munge.socket,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd-%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog=$home/prolog
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MinJobAge=3600
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=${PREEMPT_MODE:-REQUEUE}
NodeName=DEFAULT CPUs=2 RealMemory=256000 Gres=gpu:2
NodeName=one NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001
NodeName=two NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002
PartitionName=cpu Nodes=ALL LLN=YES
PartitionName=gpu Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=2
END
# Jobs do not inherit SLURM_CONF.
mount --bind "$home/etc" /etc/slurm

mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge.socket" --pid-file "$home/munged.pid" \
    --log-file "$home/munged.log" --seed-file "$home/munged.seed"
slurmctld
slurmd -N one
slurmd -N two

# Notes each call of sbatch, and passes it on.
mkdir "$home/bin"
printf '#!/bin/sh\necho "$*" >>"%s/sbatch"\nexec %s "$@"\n' "$home" "$(command -v sbatch)" >"$home/bin/sbatch"
chmod +x "$home/bin/sbatch"

PATH="$home/bin:$PATH" "$@"
scontrol --oneliner show jobs >"$home/jobs"
