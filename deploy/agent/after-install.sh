#!/bin/sh
# Nothing is started, and Slurm is not touched.
set -e
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart slurmfit-agent.service
fi
