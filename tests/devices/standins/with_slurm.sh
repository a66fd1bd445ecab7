#!/bin/bash
# with_slurm.sh COMMAND...: runs COMMAND beside a real one-node Slurm, in a network namespace with only loopback.
# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -eu
if [ -z "${PLAINVISION_TEST_SLURM:-}" ]; then
    PLAINVISION_TEST_SLURM=1 exec unshare --net bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's address lookup fails when 127.0.0.1 is the only one

home=$(mktemp -d) node=$(hostname -s) daemons=()
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
(umask 077 && head -c 1024 /dev/urandom > "$home/key")
export SLURM_CONF=$home/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmUser=root
SlurmctldHost=$node(127.0.0.1)
NodeName=$node NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=$node Default=YES State=UP
SlurmdParameters=config_overrides
SelectType=select/cons_tres
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
END

start() { "$@" >> "$home/log" 2>&1 & daemons=($! "${daemons[@]}"); }
stop() {
    timeout 5 scancel --partition all || true
    for pid in "${daemons[@]}"; do kill "$pid" && wait "$pid" || true; done
    rm -rf "$home"
}
trap stop EXIT
start munged --foreground --force --key-file="$home/key" --socket="$home/munge.socket" \
    --pid-file="$home/munge.pid" --seed-file="$home/munge.seed"
for _ in $(seq 50); do [ -S "$home/munge.socket" ] || sleep 0.1; done
start slurmctld -D
start slurmd -D
until [ "$(timeout 2 sinfo --noheader --format %t 2> /dev/null)" = idle ]; do
    if [ $SECONDS -gt 60 ]; then cat "$home/log"; exit 1; fi
    sleep 1
done
"$@"
