#!/bin/bash
# Unpacks the user-mode kernel that guest.sh boots. Debian 12's own cannot start a process on a CPU with AMX.
set -euo pipefail
D=/var/tmp/slurmfit-kernel
[ ! -x "$D/linux" ] || exit 0
. "$(dirname "$0")/debian.sh"
unpack forky user-mode-linux
relink "$D/usr/bin/linux.uml" "$L"
ln -s usr/bin/linux.uml "$D/linux"
