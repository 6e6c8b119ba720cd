#!/bin/bash
# Makes a package's own Python environment, which will be in /opt/NAME on the target hosts.
#   environment.sh ROOT NAME PIP_ARGUMENTS...
set -euo pipefail
root=$1 name=$2 environment=$1/opt/$2 here=$(dirname "$0")
shift 2
pip() { "$BUILD_PYTHON" -m pip --python "$environment/bin/python" --quiet "$@"; }

"$PYTHON" -m venv --without-pip "$environment"
pip install --no-compile --constraint "$here/../../requirements.lock" "$@"
libraries=$(echo "$environment"/lib/python*/site-packages)
if [ -d "$libraries/psycopg_binary" ]; then
    # That wheel bundles OpenSSL and Kerberos, with no notices and no security updates. This uses the system's libpq.
    pip uninstall --yes psycopg-binary
    CFLAGS="-O1 -g0" pip install --no-compile "psycopg-c==$(sed -n 's/^psycopg==//p' "$here/../../requirements.lock")"
    strip "$libraries"/psycopg_c/*.so
fi
"$environment/bin/python" -IB "$here/notices.py" | install -D -m 644 /dev/stdin "$root/usr/share/doc/$name/NOTICES"

# Scripts and records that name the staging directory are of no use on the target.
find "$environment/bin" -type f -delete
find "$environment" -name direct_url.json -delete
sed -i '/^command = /d' "$environment/pyvenv.cfg"
# Nor is what never runs. LightGBM needs only SciPy's sparse matrices, and slurmfit only Arrow's Parquet.
find "$libraries" -type d \( -name tests -o -name sample_data \) -prune -exec rm -r {} +
find "$libraries" -path "$libraries/job_submit" -prune -o -regextype egrep -regex '.*\.(pyi|pyx|pxd|pxi|[cha]|cc|cpp)' -type f -exec rm {} +
rm -rf "$libraries"/{scipy.libs,pyarrow/{include,*flight*,*s3*,*gcs*,*azure*,*.so.*.0.0,lib*_python*.so},lupa/lua{jit,55}*}
rm -rf "$libraries"/scipy/{cluster,datasets,fft,fftpack,integrate,interpolate,io,linalg,ndimage,odr,optimize,signal,spatial,special,stats}
"$PYTHON" -m compileall -q -j 0 --invalidation-mode unchecked-hash -s "$root" -p / "$environment/lib"
