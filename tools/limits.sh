#!/usr/bin/env bash
# Runs the op tests on each meaner device, then with subgroups of 4 and 16. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.."
folders=(tests/{ops,bridge,lang,language,custom})
status=0
for limits in tiny bare gpu intel words apple plain; do
    echo "== $limits"
    python -m pytest -q "${folders[@]}" --limits "$limits" "$@" || status=1
done
for bits in 128 512; do  # Mesa 26's software driver reads this
    echo "== subgroups of $((bits / 32))"
    LP_NATIVE_VECTOR_WIDTH=$bits python -m pytest -q "${folders[@]}" "$@" || status=1
done
exit $status
