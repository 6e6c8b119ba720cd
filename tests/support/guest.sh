#!/bin/bash
# Runs a script as root on a kernel of its own (from get-kernel.sh), with cgroup v2 and MIB of memory.
#   guest.sh MIB SCRIPT          (exits with the script's status)
# The guest sees this host's files read-only, has only loopback, and writes under /run, which counts as its memory.
# It has one CPU, and touching memory is slow, so keep jobs small.
set -euo pipefail
# This branch ends in a power-off, so it goes by what no host has: a root of the guest kernel's hostfs.
if [ "$(stat -f -c %t /)" = c0ffee ]; then
  export PATH=/usr/sbin:/usr/bin:/sbin:/bin LAB_GUEST=1 HOME=/run TMPDIR=/run
  mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /run
  ln -s /proc/self/fd /dev/fd 2>/dev/null || true
  hostname guest; ip link set lo up; echo "127.0.0.1 localhost guest" >/run/hosts; mount --bind /run/hosts /etc/hosts
  ip address add 127.0.0.2/8 dev lo  # with no second address, getaddrinfo takes IPv4 for unconfigured
  # What systemd would have set up.
  mkdir /sys/fs/cgroup/{init,system.slice}; echo 1 >/sys/fs/cgroup/init/cgroup.procs
  for parent in /sys/fs/cgroup{,/system.slice}; do echo "+cpu +memory +pids" >"$parent/cgroup.subtree_control"; done
  echo "guest up"; cd /run; status=0; bash "$GUEST_SCRIPT" || status=$?
  echo "guest exit $status"; echo o >/proc/sysrq-trigger; sleep 60
fi
[ $# = 2 ] || { echo "usage: $0 MIB SCRIPT" >&2; exit 2; }
dir=$(mktemp -d); trap 'rm -rf "$dir"' EXIT
# The kernel signals its process group, and can signal pid -1, as it powers off. Here both reach only its own processes.
TMPDIR=/dev/shm unshare --pid --fork --kill-child --mount-proc setsid \
  timeout "${GUEST_SECONDS:-1000}" /var/tmp/slurmfit-kernel/linux mem="$1M" \
  root=/dev/root rootfstype=hostfs rootflags=/ ro loglevel=1 \
  init="$(realpath "$0")" GUEST_SCRIPT="$(realpath "$2")" con=null con0=null,fd:1 uml_dir="$dir" </dev/null | tee "$dir/out" || true
status=$(sed -n 's/^guest exit \([0-9]*\).*/\1/p' "$dir/out"); exit "${status:-124}"
