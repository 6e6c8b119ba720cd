#!/bin/sh
# Creates the user and the directories. Nothing is started, and Slurm is not touched: `slurmfit setup` does that.
set -e
systemd-sysusers slurmfit.conf
# A login node may have no group slurm, and needs no directories.
if getent group slurm >/dev/null; then systemd-tmpfiles --create slurmfit.conf; fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart slurmfit-serve.service slurmfit-guard.service slurmfit-advise.service
fi
