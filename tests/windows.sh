#!/usr/bin/env bash
# Runs the tests on conda-forge's Windows Python, under Wine. Needs wine, micromamba and binutils, on x86-64 Linux.
# Usage: windows.sh FOLDER [PYTEST ARGUMENTS]. PYTHON_VERSION picks the Python of a new FOLDER.
set -euo pipefail
root=$1
shift
cd "$(dirname "$0")/.."

# Microsoft's own C and C++ runtimes come with this Python. Wine's lack functions that numpy and ONNX Runtime call.
export WINEPREFIX="$root/wine" WINEDEBUG=-all
export WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml="

if [ ! -e "$root/ready" ]; then
  version=${PYTHON_VERSION:-3.11}
  micromamba create -qy -p "$root/python" --platform win-64 -c conda-forge "python=$version"
  # pip judges markers by the host, so colorama, which click and pytest need on Windows, is asked for by name.
  python3 -m pip install -q --disable-pip-version-check --no-compile --target "$root/python/Lib/site-packages" \
    --platform win_amd64 --python-version "$version" --only-binary :all: \
    '.[text,audio]' colorama pytest pytest-timeout pytest-xdist hypothesis
  # The tests and the programs that they start import the checkout, not the copy that brought the dependencies.
  rm -r "$root/python/Lib/site-packages/quantkit"
  echo "Z:$PWD" > "$root/python/Lib/site-packages/quantkit.pth"
  # Wine 8 lacks the library from which tokenizers takes random bytes. This one forwards to an older function for that.
  printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$root/random.def"
  ld -m i386pep --shared -e 0 -o "$root/python/bcryptprimitives.dll" "$root/random.def"
  wine winecfg -v win10
  touch "$root/ready"
fi

# Python cannot start on the handle that Wine makes of a Unix file or of a closed input, so it is given pipes.
unset PYTHONPATH
true | WINEPATH="Z:$root/python;Z:$root/python/Library/bin" wine "$root/python/python.exe" -m pytest "$@" 2>&1 | cat
