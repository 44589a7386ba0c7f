#!/usr/bin/env bash
# Runs the kernel tests on the aarch64 build of ONNX Runtime, under qemu-user. Needs Debian or Ubuntu with arm64 sources.
set -euo pipefail
root=$1
cd "$(dirname "$0")/.."

if [ ! -e "$root/ready" ]; then
  mkdir -p "$root"/{state/lists,cache/archives}/partial
  apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State=$root/state -o Dir::State::status=/dev/null -o Dir::Cache=$root/cache"
  $apt update
  $apt install --download-only --no-install-recommends python3 libstdc++6
  for package in "$root"/cache/archives/*.deb; do dpkg -x "$package" "$root"; done
  # The runtime crashes on the host's description of its CPU, so qemu is given that of a Neoverse N1.
  mkdir -p "$root/proc"
  for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %d\nFeatures\t: fp asimd fphp asimdhp asimdrdm asimddp\nCPU implementer\t: 0x41\n' "$core"
    printf 'CPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
  done > "$root/proc/cpuinfo"
  # Tests that start Python again find this script as their interpreter.
  cat > "$root/usr/bin/python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
  chmod +x "$root/usr/bin/python"
  version=$("$root/usr/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  python3 -m pip install -q --target "$root/site" --python-version "$version" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . pytest pytest-timeout pytest-xdist hypothesis
  touch "$root/ready"
fi

PYTHONPATH="$PWD:$root/site" "$root/usr/bin/python" -m pytest -n auto --timeout 1800 \
  tests/backend/test_accuracy.py tests/backend/test_special_graphs.py tests/backend/test_mixed_precision.py tests/backend/test_targets.py \
  tests/backend/test_awkward_models.py::test_static tests/backend/test_awkward_models.py::test_dynamic \
  tests/backend/test_awkward_models.py::test_weight_only -k "not high"
