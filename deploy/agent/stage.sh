#!/bin/bash
# Lays out everything that the node package installs under ROOT.
#   stage.sh ROOT WHEEL
set -euo pipefail
root=$(realpath -m "$1")
here=$(realpath "$(dirname "$0")")

bash "$here/../packaging/environment.sh" "$root" slurmfit-agent --no-deps "$2" click msgspec nvidia-ml-py
install -D -m 755 "$here/slurmfit-agent" "$root/usr/bin/slurmfit-agent"
install -D -m 644 "$here/agent.toml" "$root/etc/slurmfit/agent.toml"
cp "$here"/../../docs/*.md "$root/usr/share/doc/slurmfit-agent"
install -d "$root/usr/lib/systemd/system/slurmd.service.wants"
ln -s ../slurmfit-plugin.service "$root/usr/lib/systemd/system/slurmd.service.wants"
cp -r "$here"/systemd/. "$root/usr/lib/systemd/system"
