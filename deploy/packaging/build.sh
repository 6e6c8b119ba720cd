#!/bin/bash
# Builds slurmfit and slurmfit-agent for this distribution and processor. Building needs a package index,
# a C compiler, and the headers of Python and libpq.
#   build.sh OUTPUT_DIRECTORY deb|rpm...        PYTHON is the target hosts' interpreter (default /usr/bin/python3).
set -euo pipefail
here=$(realpath "$(dirname "$0")")
project=$(realpath "$here/../..")
output=$(realpath -m "$1")
formats=("${@:2}")
for format in "${formats[@]}"; do
    case $format in deb | rpm) ;; *) echo "unknown format $format; give deb or rpm" >&2 && exit 2 ;; esac
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHON=${PYTHON:-/usr/bin/python3} BUILD_PYTHON=${BUILD_PYTHON:-$project/.venv/bin/python}
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$project/pyproject.toml")
python_version=$("$PYTHON" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
mkdir -p "$output"
"$BUILD_PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$project"

deb() {
    install -D -m 755 "$scripts/after-install.sh" "$root/DEBIAN/postinst"
    install -m 755 "$scripts/before-removal.sh" "$root/DEBIAN/prerm"
    find "$root/etc" -type f -printf '/etc/%P\n' >"$root/DEBIAN/conffiles"
    cat >"$root/DEBIAN/control" <<END
Package: $name
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${MAINTAINER:-slurmfit maintainers <root@localhost>}
Section: admin
Priority: optional
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: python$python_version, $deb_needs
Suggests: $deb_suggests
Description: $summary
END
    dpkg-deb --root-owner-group -Zzstd -z9 --build "$root" "$output"
    rm -r "$root/DEBIAN"
}

rpm() {
    rpmbuild --quiet -bb "$here/package.spec" --define "_topdir $work/rpm" --define "_rpmdir $output" \
        --define "package_name $name" --define "release_version $version" --define "summary_text $summary" \
        --define "staged $root" --define "scripts $scripts" --define "needs /usr/bin/python$python_version, $rpm_needs"
}

package() {
    root=$work/$name
    bash "$scripts/stage.sh" "$root" "$work"/*.whl
    chmod -R u+w,go-w,a+rX "$root"
    for format in "${formats[@]}"; do "$format"; done
}

name=slurmfit scripts=$here summary="Fits Slurm jobs' memory and time requests to what they will really use" \
    deb_needs="libgomp1, libpq5, lua-socket, systemd" rpm_needs="libgomp, libpq, lua-socket, systemd" deb_suggests=postgresql package
name=slurmfit-agent scripts=$project/deploy/agent summary="Lends memory to the Slurm jobs on a compute node, and measures them" \
    deb_needs="gcc, libc6-dev, systemd" rpm_needs="gcc, glibc-devel, systemd" deb_suggests="libslurm-dev, munge" package
