#!/bin/bash
# Makes a package's own Python environment, which will be at DIRECTORY on the target hosts.
#   environment.sh ROOT DIRECTORY PIP_ARGUMENTS...
set -euo pipefail
root=$1 environment=$1$2
shift 2

"$PYTHON" -m venv --without-pip "$environment"
"$BUILD_PYTHON" -m pip --python "$environment/bin/python" install --quiet --no-compile \
    --constraint "$(dirname "$0")/../../requirements.lock" "$@"
# Scripts and records that name the staging directory are of no use on the target.
find "$environment/bin" -type f -delete
find "$environment" -name direct_url.json -delete
sed -i '/^command = /d' "$environment/pyvenv.cfg"
"$PYTHON" -m compileall -q -j 0 --invalidation-mode unchecked-hash -s "$root" -p / -x '/tests?/' "$environment/lib"
