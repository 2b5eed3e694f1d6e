#!/bin/sh
# Checks for what swapstore needs from the system, for the Python given as the first argument.
# As root on Debian or Ubuntu it installs what is missing. Otherwise it says how to, and goes on.
set -eu

python=${1:-python3}
purpose=${2:-} # "test", "test-all", "bench" or "sanitize" adds what that target needs

has() { command -v "$1" >/dev/null 2>&1; }
python_can() { "$python" -c "$1" >/dev/null 2>&1; }
can_install() { [ "$(id -u)" = 0 ] && has apt-get; }

# Newer releases renamed the library. Without package lists, libaio-dev brings in the right one.
libaio_package() {
    for name in libaio1t64 libaio1; do
        if apt-cache show "$name" 2>/dev/null | grep -q '^Filename:'; then
            echo "$name"
            return
        fi
    done
    echo libaio-dev
}

missing_packages() {
    has "${CC:-cc}" || printf ' gcc'
    [ -e /usr/include/stdio.h ] || printf ' libc6-dev'
    if has "$python"; then
        name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
        python_can 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' ||
            printf ' %s-dev' "$name"
        python_can 'import ensurepip, venv' || printf ' %s-venv' "$name"
    else
        printf ' python3 python3-dev python3-venv'
    fi
    python_can 'import ctypes; ctypes.CDLL("libaio.so.1")' ||
        python_can 'import ctypes; ctypes.CDLL("libaio.so.1t64")' ||
        printf ' %s' "$(libaio_package)"
    if [ "$purpose" = test ]; then
        has c++ || printf ' g++'
        has prometheus && has promtool || printf ' prometheus'
        has systemd-analyze || printf ' systemd'
        has git || printf ' git'
        has qemu-aarch64 || printf ' qemu-user'
        has aarch64-linux-gnu-gcc || printf ' gcc-aarch64-linux-gnu libc6-dev-arm64-cross'
    fi
    if [ "$purpose" = test-all ]; then
        has mpirun.openmpi || printf ' openmpi-bin'
    fi
    if [ "$purpose" = bench ]; then
        has fio || printf ' fio'
        has c++ || printf ' g++'
        [ -e /usr/include/libaio.h ] || printf ' libaio-dev'
    fi
    if [ "$purpose" = sanitize ] && has "${CC:-cc}"; then
        # A compiler that lacks a library prints its bare name.
        if ! [ -e "$("${CC:-cc}" -print-file-name=libasan.so)" ] ||
            ! [ -e "$("${CC:-cc}" -print-file-name=libubsan.so)" ]; then
            printf ' libgcc-%s-dev' "$("${CC:-cc}" -dumpversion | cut -d. -f1)"
        fi
    fi
}

require_python() {
    python_can 'import sys; sys.exit(sys.version_info < (3, 11))' && return
    found=$("$python" --version 2>/dev/null) || found="not installed"
    echo "swapstore needs Python 3.11 or later, and $python is $found." >&2
    echo "Install a newer one and name it, as in: make demo PYTHON=python3.12" >&2
    exit 1
}

install_missing() {
    apt-get update || true # one unreachable source need not stop the others
    # shellcheck disable=SC2046 # one word per package
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(missing_packages)
}

if has "$python" || [ "$python" != python3 ]; then
    require_python
fi
missing=$(missing_packages)
if [ -n "$missing" ] && ! { can_install && install_missing; }; then
    echo "Some system packages are missing. On Debian or Ubuntu, this installs them:" >&2
    echo "    sudo apt-get update && sudo apt-get install$missing" >&2
    echo "Going on without them. Without libaio, swapstore does its I/O on threads." >&2
fi
require_python
