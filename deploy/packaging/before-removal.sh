#!/bin/sh
# The guardian restores every capped job as it stops. The argument is dpkg's "remove" or rpm's 0, unless upgrading.
set -e
if [ "$1" = remove ] || [ "$1" = 0 ]; then
    if [ -d /run/systemd/system ]; then
        systemctl disable --now slurmfit-serve.service slurmfit-ingest.timer slurmfit-train.timer slurmfit-advise.service
        systemctl disable --now slurmfit-digest.timer slurmfit-guard.service
    fi
    find /opt/slurmfit -name __pycache__ -prune -exec rm -rf {} +
fi
