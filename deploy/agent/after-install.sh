#!/bin/sh
# The arguments are dpkg's "configure" and the last version, or rpm's count of versions.
set -e
case $1,${2:-} in configure, | 1,) systemctl enable slurmfit-agent.service && start=restart ;; *) start=try-restart ;; esac
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl "$start" slurmfit-agent.service
    # That builds and loads the plugin. Running jobs are not disturbed.
    if systemctl --quiet is-active slurmd.service; then systemctl restart slurmd.service; fi
    if systemctl --quiet is-failed slurmfit-plugin.service; then journalctl -u slurmfit-plugin -n 5 -o cat >&2; fi
fi
