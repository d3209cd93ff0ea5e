#!/bin/bash
# Starts a one-node Slurm of its own, and runs the program "$1" in a batch job: three tasks on shared memory, then three
# on UCX. It expects to be the first process of fresh network, host name and process namespaces, with which it all ends.
set -eu
dir=$(mktemp -d)
trap '[ $? = 0 ] || tail -n 20 "$dir"/*.log; rm -rf "$dir"' EXIT
chmod 755 "$dir"
cd "$dir"
hostname localhost
ip link set lo up
# Slurm resolves no name on a machine that has only a loopback address.
ip link add cable type veth peer name other
ip address add 10.77.0.1/24 dev cable
ip link set cable up

(umask 077 && head -c 64 /dev/urandom >munge.key)
munged --foreground --force --key-file=munge.key --socket="$dir/munge.socket" --pid-file="$dir/munge.pid" \
    --seed-file="$dir/munge.seed" 2>munge.log &
until [ -S munge.socket ]; do sleep 0.1; done

export SLURM_CONF=$dir/slurm.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
TmpFS=$dir
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes=localhost Default=YES
CONF
echo CgroupPlugin=cgroup/v1 >cgroup.conf
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
until [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; do jobs %slurmctld %?slurmd >/dev/null; sleep 0.2; done

cat >job.sh <<JOB
#!/bin/bash -e
#SBATCH --ntasks=3
#SBATCH --output=job.log
export UCX_NET_DEVICES=lo
srun --mpi=pmix "$1"
RANKWIRE_TRANSPORT=ucx srun --mpi=pmix "$1"
JOB
sbatch --wait job.sh
cat job.log
