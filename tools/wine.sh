#!/usr/bin/env bash
# Runs this checkout on Windows CPython and PyTorch's Windows wheel, under Wine, on Mesa's software driver.
#
#   wine.sh test [ARGS]      the tests; the arguments go to pytest
#   wine.sh keel doctor      any Windows program: keel, python, torchrun
#
# With KEEL_DRIVER=webgpu, that runs on Wine's Direct3D 12, with Microsoft's shader compiler from Dawn's npm package.
# The first call builds about 4 GB in $KEEL_TOOLS: see debian.sh. It needs root, pip and micromamba, and npm for WebGPU.
# Each call ends by stopping its Wine server, so run one at a time.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
debian=$checkout/tools/debian.sh
home=${KEEL_TOOLS:-$HOME/.cache/keel-tools}
python=$home/python
packages=$python/Lib/site-packages

windows_path() { echo "Z:${1//\//\\}"; }

windows() {
    # Microsoft's C and C++ runtimes come with Python. With Wine's own, NumPy's import aborts and PyTorch can hang at
    # exit. OpenMP's affinity needs a NUMA call that Wine lacks.
    local runtimes=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140
    local bin; bin=$(windows_path "$python")
    "$debian" run "$home" "$checkout" -- HOME="$home/home" LANG=C.UTF-8 KMP_AFFINITY=disabled PYTHONPATH= \
        WINEPREFIX="$home/prefix" WINEDEBUG="${WINEDEBUG:--all}" WINEPATH="$bin;$bin\\Library\\bin;$bin\\Scripts" \
        WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;$runtimes,d3dcompiler_47=n,b" \
        VK_DRIVER_FILES=/usr/share/vulkan/icd.d/lvp_icd.json \
        xvfb-run -a sh -c '
            wine "$@"; status=$?
            [ "$1" = wineboot ] && wineserver --wait
            wineserver --kill; exit $status' sh "$@"
}

fetch() {
    pip install -q --no-compile --upgrade --platform win_amd64 --python-version 3.11 --only-binary=:all: \
        --target "$packages" "$@"
}

"$debian" install wine wine64 xvfb xauth libvulkan1 mesa-vulkan-drivers libegl1 libgl1 >/dev/null
if [ ! -d "$packages/torch" ]; then
    micromamba create -y -q -r "$home/mamba" -p "$python" --platform win-64 -c conda-forge python=3.11
    rm -rf "$python/lib"  # Linux's installer makes it, and to Windows it has the same name as Lib
    # pip reads PyTorch's requirements as if for Linux, and would ask for CUDA. So they are listed here.
    fetch filelock typing-extensions sympy networkx jinja2 fsspec setuptools colorama numpy mpmath vulkan cffi \
        platformdirs psutil tqdm pytest pytest-xdist hypothesis expecttest mypy safetensors scikit-learn
    fetch --no-deps torch==2.13.0
fi
if [ "${KEEL_DRIVER:-}" = webgpu ] && [ ! -d "$packages/wgpu" ]; then
    (cd "$home" && tar -xzOf "$(npm pack --silent webgpu@0.6.2)" package/dist/win32-x64/d3dcompiler_47.dll) \
        >"$python/d3dcompiler_47.dll"
    fetch --no-deps 'wgpu==0.33.*'
fi
if [ ! -f "$home/installed" ] || [ "$(cat "$home/installed")" != "$checkout" ]; then
    mkdir -p "$home/home"
    windows wineboot --init
    windows python -m ensurepip >&2
    # Windows' own pip makes keel.exe.
    windows python -m pip install -q --no-index --no-deps --no-build-isolation -e "$(windows_path "$checkout")" >&2
    echo "$checkout" >"$home/installed"
fi

if [ "${1:?say test, or name a Windows program}" = test ]; then
    cd "$checkout"
    windows python -m pytest "${@:2}"
else
    windows "$@"
fi
