#!/bin/sh
# The argument is dpkg's "remove" or rpm's 0, unless upgrading.
set -e
if [ "$1" = remove ] || [ "$1" = 0 ]; then
    if [ -d /run/systemd/system ]; then systemctl disable --now slurmfit-agent.service; fi
    # New steps then have Slurm's own limits.
    rm -rf /var/lib/slurmfit-plugin
    find /opt/slurmfit-agent -name __pycache__ -prune -exec rm -rf {} +
fi
