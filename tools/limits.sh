#!/usr/bin/env bash
# Runs the op tests on each meaner device, then with subgroups of 4 and 16. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
for limits in tiny bare gpu plain; do
    echo "== $limits"
    python -m pytest -q tests/ops tests/lang --limits "$limits" "$@" || status=1
done
# Mesa 26's software driver reads this variable. At 512 bits its own compiler crashes on some float64 kernels.
echo "== subgroups of 4"
LP_NATIVE_VECTOR_WIDTH=128 python -m pytest -q tests/ops tests/lang "$@" || status=1
echo "== subgroups of 16"
LP_NATIVE_VECTOR_WIDTH=512 python -m pytest -q tests/ops tests/lang --limits no-float64 "$@" || status=1
exit $status
