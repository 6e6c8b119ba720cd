# Functions that run programs from a newer Debian suite, with that suite's libc. They install and mount nothing.
# The caller sets D, the directory to unpack into.

# unpack SUITE PACKAGE...
unpack() {
  local suite=$1 A=$D/apt mirror deb; shift
  mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -m1 '/debian/$')  # needs an earlier apt-get update
  mkdir -p "$A"/{lists,archives}/partial; : >"$A/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$A/sources.list"
  local O=(-qq -o Dir::Etc::sourcelist="$A/sources.list" -o Dir::Etc::sourceparts=- -o Dir::State::lists="$A/lists"
           -o Dir::State::status="$A/status" -o Dir::Cache="$A" -o APT::Sandbox::User=root)
  apt-get "${O[@]}" update
  apt-get "${O[@]}" -y -d --no-install-recommends install "$@" patchelf
  for deb in "$A"/archives/*.deb; do
    case ${deb##*/} in lib* | zlib* | patchelf* | slurm* | user-mode-linux*) dpkg -x "$deb" "$D" ;; esac
  done
  rm -r "$A"
}

L=$D/usr/lib/x86_64-linux-gnu
patchelf() { "$L/ld-linux-x86-64.so.2" --library-path "$L" "$D/usr/bin/patchelf" "$@"; }

# relink PROGRAM LIBRARY_PATH
relink() { patchelf --set-interpreter "$L/ld-linux-x86-64.so.2" --force-rpath --set-rpath "$2" "$1"; }
