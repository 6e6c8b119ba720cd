#!/bin/bash
# Lays out everything that a package installs under ROOT, with its own Python environment in /opt/slurmfit.
#   stage.sh ROOT WHEEL
set -euo pipefail
root=$(realpath -m "$1")
project=$(realpath "$(dirname "$0")/../..")
environment=$root/opt/slurmfit

bash "$project/deploy/packaging/environment.sh" "$root" slurmfit "$2"
install -d "$root"/usr/{bin,lib/slurmfit,lib/systemd/system,share/doc/slurmfit,share/slurmfit} "$root/etc/slurmfit"
printf '#!/opt/slurmfit/bin/python -P\nfrom job_submit.cli.main import main\n\nif __name__ == "__main__":\n    main()\n' >"$root/usr/bin/slurmfit"
chmod 755 "$root/usr/bin/slurmfit"
slurmfit() { "$environment/bin/python" -P "$root/usr/bin/slurmfit" "$@"; }
slurmfit config sample |
    sed -e 's|^#database =.*|database = "postgresql+psycopg:///slurmfit"|' -e 's|^#metrics_port =.*|metrics_port = 9817|' \
        -e '0,/^#mode =/s//mode =/' >"$root/etc/slurmfit/slurmfit.toml"
for pair in bash:bash-completion/completions/slurmfit zsh:zsh/vendor-completions/_slurmfit \
    fish:fish/vendor_completions.d/slurmfit.fish; do
    _SLURMFIT_COMPLETE=${pair%%:*}_source slurmfit | install -D -m 644 /dev/stdin "$root/usr/share/${pair#*:}"
done

cp -r "$project"/deploy/systemd/. "$root/usr/lib/systemd/system"
install -D -m 644 "$project/deploy/packaging/sysusers.conf" "$root/usr/lib/sysusers.d/slurmfit.conf"
install -D -m 644 "$project/deploy/packaging/tmpfiles.conf" "$root/usr/lib/tmpfiles.d/slurmfit.conf"
cp "$project"/deploy/monitoring/{alerts.yml,dashboard.json} "$project/job_submit/advice/predict_time.c" "$root/usr/share/slurmfit"
cp "$project/job_submit/digest/digest.txt" "$root/usr/share/slurmfit"
cp -r "$project"/{README,CHANGELOG}.md "$project/docs" "$root/usr/share/doc/slurmfit"
# A SPANK plugin works only with the Slurm release that it was built against.
if echo '#include <slurm/spank.h>' | cc -E - >/dev/null 2>&1; then
    cc -O2 -shared -fPIC -o "$root/usr/lib/slurmfit/predict_time.so" "$project/job_submit/advice/predict_time.c"
fi
