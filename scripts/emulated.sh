#!/usr/bin/env bash
# Runs this checkout on Windows under Wine, or on AArch64 under qemu, from Linux on x86-64.
set -euo pipefail

usage() {
    cat >&2 << 'END'
usage: scripts/emulated.sh wine|aarch64 [PYTEST_ARGUMENTS | fuzz FUZZ_ARGUMENTS | python ARGUMENTS]

Without more arguments it runs the tests in scripts/slice.txt, and then the fuzzer on each subject.
It needs micromamba, and Debian's wine and wine64 or its qemu-user. Python and the wheels are
installed on first use, under $EMULATED_DIR or .venv/emulated.
END
    exit 2
}

need() {
    command -v "$1" > /dev/null || { echo "emulated.sh: $1 is not installed" >&2 && exit 1; }
}

install_python() { # PLATFORM PACKAGES...
    need micromamba
    micromamba create --yes --quiet --root-prefix "$top/mamba" --prefix "$home/python" \
        --override-channels --channel conda-forge --platform "$1" "python=$python_version" "${@:2}"
}

# Unlike pip, uv evaluates the requirements' markers for the other platform.
install_wheels() { # FOLDER PLATFORM OPTIONS...
    if [[ ! -x $top/tools/bin/uv ]]; then
        python3 -m venv "$top/tools"
        "$top/tools/bin/pip" install --quiet uv
    fi
    "$top/tools/bin/uv" pip install --quiet --python "$top/tools/bin/python" --only-binary :all: \
        --target "$1" --python-platform "$2" --python-version "$python_version" "${@:3}" \
        --requirement pyproject.toml --extra onnx hypothesis pytest
    # The checkout, by a file that child processes read too.
    printf '%s\n' "$root/src" "$root/tests" > "$1/checkout.pth"
}

install_wine() {
    install_python win-64 ucrt vc14_runtime # Microsoft's C runtime: Wine's own lacks parts
    # Later builds of safetensors need bcryptprimitives.dll, which Wine 8 lacks.
    install_wheels "$home/python/Lib/site-packages" x86_64-pc-windows-msvc \
        -c constraints.txt safetensors==0.4.3 --extra demo onnxruntime
}

python_wine() {
    # Intel's OpenMP runtime cannot read Wine's topology.
    KMP_AFFINITY=disabled WINEPREFIX=$home/prefix WINEDEBUG=-all \
        WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml,winedbg.exe=' \
        WINEPATH=$home/python/Library/bin wine "$home/python/python.exe" "$@" < /dev/null 2>&1 | cat
}

install_aarch64() {
    CONDA_OVERRIDE_GLIBC=2.28 install_python linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    # From 2.11 on, PyTorch's wheel for this platform needs the CUDA libraries.
    echo torch==2.10.0 > "$home/torch.txt"
    grep -v '^torch==' constraints.txt > "$home/constraints.txt"
    install_wheels "$home/python/lib/python$python_version/site-packages" aarch64-manylinux_2_28 \
        -c "$home/constraints.txt" --override "$home/torch.txt"
    # With -0 this is `sys.executable`, so child processes are emulated too. On qemu's default CPU,
    # PyTorch's transposed convolution meets an illegal instruction.
    cat > "$home/python/bin/emulated" << END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$home/python/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$home/python/lib" -0 "\$0" "$home/python/bin/python$python_version" "\$@"
END
    chmod +x "$home/python/bin/emulated"
}

python_aarch64() {
    "$home/python/bin/emulated" "$@"
}

platform=${1-}
case $platform in
    wine) need wine && cases=(calls=400 models=30 files=100) chosen="" ;;
    # qemu 7.2 itself aborts or hangs in the forked child of a process with threads.
    aarch64) need qemu-aarch64 && cases=(calls=50 models=5 files=10) chosen="not forked" ;;
    *) usage ;;
esac
shift

python_version=3.11
root=$(cd "$(dirname "$0")/.." && pwd)
top=$(realpath -m "${EMULATED_DIR:-$root/.venv/emulated}")
home=$top/$platform
cd "$root"

wanted=$({ declare -f "install_$platform" install_wheels && cat pyproject.toml constraints.txt; } | cksum)
if [[ ! -f $home/installed || $(< "$home/installed") != "$root $wanted" ]]; then
    mkdir -p "$home"
    rm -rf "$home/installed" "$home/python"
    "install_$platform"
    echo "$root $wanted" > "$home/installed"
fi

unset PYTHONHOME PYTHONPATH
export OMP_WAIT_POLICY=PASSIVE SKIMCONV_CACHE_DIR=$home/kernels
case ${1-} in
    python) "python_$platform" "${@:2}" ;;
    fuzz) "python_$platform" -m "$@" ;;
    "")
        status=0
        mapfile -t tests < <(grep '^tests/' scripts/slice.txt)
        "python_$platform" -m skimconv info
        "python_$platform" -m pytest -k "$chosen" "${tests[@]}" || status=1
        for each in "${cases[@]}"; do
            "python_$platform" -m fuzz --subject "${each%=*}" --cases "${each#*=}" --jobs 1 || status=1
        done
        exit $status
        ;;
    *) "python_$platform" -m pytest "$@" ;;
esac
