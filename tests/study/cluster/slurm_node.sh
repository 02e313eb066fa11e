#!/usr/bin/env bash
# A one-node Slurm in the folder $1, until standard input closes. Run it as root, under `unshare --net`.
set -euo pipefail
cd "$1"
ip link set lo up
ip link add spare0 type veth peer name spare1  # With loopback alone, Slurm resolves no address at all.
ip address add 192.0.2.1/32 dev spare0
ip link set spare0 up
mkdir state spool
head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
# A requeued job waits cred_expire seconds.
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$PWD/munge.sock,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
CONF
export SLURM_CONF=$PWD/slurm.conf
trap 'scancel --user=root || true; kill $(jobs -p); wait' EXIT
munged -F -f --key-file="$PWD/munge.key" --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" >munge.log 2>&1 &
for _ in $(seq 100); do [ -S munge.sock ] || sleep 0.1; done
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D -N localhost >slurmd.log 2>&1 &
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
        echo ready
        cat >/dev/null
        exit
    fi
    sleep 0.5
done
exit 1
