#!/bin/bash
# Builds packages for this distribution and processor. Building needs a package index; installing does not.
#   build.sh OUTPUT_DIRECTORY deb|rpm...
set -euo pipefail
here=$(realpath "$(dirname "$0")")
output=$(realpath -m "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../../pyproject.toml")
python_version=$("${PYTHON:-/usr/bin/python3}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
summary="Fits Slurm jobs' memory and time requests to what they will really use"
mkdir -p "$output"
bash "$here/stage.sh" "$work/root"

deb() {
    install -D -m 755 "$here/after-install.sh" "$work/root/DEBIAN/postinst"
    install -m 755 "$here/before-removal.sh" "$work/root/DEBIAN/prerm"
    echo /etc/slurmfit/slurmfit.toml >"$work/root/DEBIAN/conffiles"
    cat >"$work/root/DEBIAN/control" <<END
Package: slurmfit
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${MAINTAINER:-slurmfit maintainers <root@localhost>}
Section: admin
Priority: optional
Installed-Size: $(du -sk "$work/root" | cut -f1)
Depends: python$python_version, libgomp1, lua-socket, systemd
Suggests: postgresql
Description: $summary
END
    dpkg-deb --root-owner-group -Zzstd -z3 --build "$work/root" "$output"
    rm -r "$work/root/DEBIAN"
}

rpm() {
    rpmbuild --quiet -bb "$here/slurmfit.spec" --define "_topdir $work/rpm" --define "_rpmdir $output" \
        --define "staged $work/root" --define "scripts $here" --define "release_version $version" \
        --define "python_version $python_version" --define "summary_text $summary"
}

for format in "$@"; do
    case $format in deb | rpm) "$format" ;; *) echo "unknown format $format; give deb or rpm" >&2 && exit 2 ;; esac
done
