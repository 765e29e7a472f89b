#!/usr/bin/env bash
# cuda_by_driver.sh SOURCE: the toolchain of ./dev and pip has a CUDA that the driver serves. The
# driver and the installer are stand-ins.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$1/environment.yml" "$work"
# shellcheck source=tools/toolchain.sh
source "$1/tools/toolchain.sh"
cd "$work"
unset ATTN_TOOLCHAIN ATTN_CUDA_VERSION

die() {
  echo "$*" >&2
  exit 1
}

nvidia-smi() { [[ -n $installed ]] && printf '%s\n' "$installed" "$installed"; }

install_packages() {
  install -D /dev/null "$1/bin/$(uname -m)-conda-linux-gnu-g++"
  printf '%s\n' "${@:2}" >"$1/packages"
}

# expect DRIVER CUDA
expect() (
  installed=$1
  use_toolchain cuda
  found=$(grep '^cuda-.*=' "$toolchain/packages" | paste -sd ' ')
  [[ $found == "cuda-version=$2 cuda-nvcc=$2" ]] || die "driver '$1' got $found, and not CUDA $2"
)

expect 570.172.08 12.8
expect 580.65.06 13.0
expect 535.54.03 12.8
expect "" 13.0
ATTN_CUDA_VERSION=12.9 expect 580.65.06 12.9
ATTN_CUDA_VERSION=13.0 expect 570.172.08 13.0
refusal=$(ATTN_CUDA_VERSION=12.4 expect "" 12.4 2>&1) && die "CUDA 12.4 was taken"
[[ $refusal == *"12.8 or later"* ]]
