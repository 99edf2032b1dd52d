#!/usr/bin/env bash
# Runs the op tests on WebGPU, and then gives every kernel that they built to Tint, the strictest reader of WGSL.
# WGSL has no float64, which is wgpu's own addition, so that is turned off.
# Arguments go to pytest, in place of tests/ops. It needs npm, and keeps Dawn in $KEEL_TOOLS: see debian.sh.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
dawn=${KEEL_TOOLS:-$HOME/.cache/keel-tools}/dawn
[ -d "$dawn/node_modules/webgpu" ] || npm install --silent --ignore-scripts --prefix "$dawn" webgpu@0.6.2

kernels=$(mktemp -d)
trap 'rm -r "$kernels"' EXIT
cd "$checkout"
status=0
KEEL_DRIVER=webgpu KEEL_DISABLE=float64 python -m pytest -q --wgsl="$kernels" "${@:-tests/ops}" || status=$?
cd "$dawn"
node "$checkout/tools/tint.mjs" "$kernels"
exit $status
