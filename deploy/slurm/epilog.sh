#!/bin/sh
# Slurm's Epilog. It needs the settings in the slurm.conf beside it.
# Lets checks run again, and drains the node if the job has left its GPU hung.
PATH=${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin

apufleet-agent hold --release "slurm-$SLURM_JOB_ID"

line=$(apufleet-agent health)
if [ $? -eq 2 ]; then
    scontrol update "NodeName=$SLURMD_NODENAME" State=DRAIN "Reason=${line%% | *}"
fi
