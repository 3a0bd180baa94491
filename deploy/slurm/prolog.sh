#!/bin/sh
# Slurm's Prolog. It needs the settings in the slurm.conf beside it.
# Keeps checks off the node during the job. If this fails, Slurm drains the node and requeues the job.
# Slurm gives its scripts no PATH.
PATH=${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin
hold=slurm-$SLURM_JOB_ID

# The length matters only if the epilog never runs. Make it your longest time limit.
apufleet-agent hold "$hold" --for 7d || exit 1

apufleet-agent health
# Only critical: a warning may be true of every node.
if [ $? -eq 2 ]; then
    apufleet-agent hold --release "$hold"
    exit 1
fi
