#!/bin/bash
# Lays out everything that the agent's package installs under ROOT.
#   stage.sh ROOT WHEEL
set -euo pipefail
root=$(realpath -m "$1")
here=$(realpath "$(dirname "$0")")

bash "$here/../packaging/environment.sh" "$root" /opt/slurmfit-agent --no-deps "$2" click msgspec nvidia-ml-py
install -D -m 755 "$here/slurmfit-agent" "$root/usr/bin/slurmfit-agent"
install -D -m 644 "$here/agent.toml" "$root/etc/slurmfit/agent.toml"
install -D -m 644 -t "$root/usr/share/doc/slurmfit-agent" "$here"/../../docs/{agent,configuration}.md
install -d "$root/usr/lib/systemd/system"
cp -r "$here"/systemd/. "$root/usr/lib/systemd/system"
