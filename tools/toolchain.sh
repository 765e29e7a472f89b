# shellcheck shell=bash
# Installs the toolchain of environment.yml into .toolchain/, and puts it on the path. Source this
# from the repository's root.

readonly RATTLER=py-rattler==0.30.0

# The packages of the named groups, one on each line.
packages_of() {
  local line group=
  while IFS= read -r line; do
    case $line in
      *'# group: '*) group=${line##* } ;;
      '  - '*) [[ -z $group || " $* " != *" $group "* ]] || echo "${line#  - }" ;;
    esac
  done <environment.yml
}

# The CUDA to install in place of the pinned one, if any. CUDA 13 needs driver 580.
other_cuda() {
  local driver
  if [[ -n ${ATTN_CUDA_VERSION-} ]]; then
    [[ $ATTN_CUDA_VERSION =~ ^(12\.[89]|1[3-9]\.[0-9]+)$ ]] ||
      die "ATTN_CUDA_VERSION is '$ATTN_CUDA_VERSION', but must be 12.8 or later, such as 13.0"
    grep -qxF "  - cuda-version=$ATTN_CUDA_VERSION" environment.yml || echo "$ATTN_CUDA_VERSION"
  elif driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
    if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then echo 12.8; fi
  fi
}

find_installer() {
  local installer
  for installer in micromamba mamba conda; do
    if command -v "$installer" >/dev/null; then
      echo "$installer"
      return
    fi
  done
  echo rattler
}

# conda's installer as a library from PyPI, for a machine that has only Python.
install_with_rattler() {
  local home=$PWD/.toolchain/rattler
  if [[ ! -d $home/rattler ]]; then
    local pip=(python3 -m pip)
    if ! python3 -m pip --version &>/dev/null; then
      python3 -m venv "$home-pip" ||
        die "python3 has neither pip nor venv. Install one of them, or micromamba."
      pip=("$home-pip/bin/pip")
    fi
    PIP_ROOT_USER_ACTION=ignore "${pip[@]}" install --quiet --disable-pip-version-check \
      --target "$home" "$RATTLER"
  fi
  PYTHONPATH=$home python3 tools/rattler_install.py "$@"
}

# install_packages PREFIX PACKAGE...
install_packages() {
  local prefix=$1 installer=${ATTN_INSTALLER:-$(find_installer)} verb=create
  shift
  echo "Installing the toolchain into $prefix with $installer"
  [[ ! -f $prefix/conda-meta/history ]] || verb=install
  case $installer in
    rattler) install_with_rattler "$prefix" "$@" ;;
    micromamba | mamba | conda)
      "$installer" "$verb" --yes --quiet --prefix "$prefix" --override-channels \
        --channel conda-forge "$@"
      ;;
    *) die "ATTN_INSTALLER is '$installer', but must be micromamba, mamba, conda or rattler" ;;
  esac
}

# install_groups PREFIX CUDA GROUP...: adds groups to those that are there. CUDA is a version, or
# empty for the pinned one.
install_groups() {
  local prefix=$1 cuda=$2 stamp=$1/libattn-installed groups packages wanted
  shift 2
  groups=$*
  if [[ -f $stamp ]]; then
    # Its files hold their own path, so a toolchain that has moved is of no use.
    if [[ $(sed -n 2p "$stamp") == "$prefix" ]]; then
      groups+=" $(head -n 1 "$stamp")"
    else
      rm -rf "$prefix"
    fi
  fi
  groups=$(tr ' ' '\n' <<<"$groups" | sort -u | paste -sd ' ')
  mapfile -t packages < <(packages_of "$groups" | sed -E "${cuda:+s/^(cuda-.*)=.*/\\1=$cuda/}")
  [[ $(uname -m) != aarch64 ]] || packages=("${packages[@]/linux-64/linux-aarch64}")
  wanted=$(printf '%s\n' "$groups" "$prefix" "${packages[@]}")
  if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then return; fi
  install_packages "$prefix" "${packages[@]}"
  echo "$wanted" >"$stamp"
}

# use_toolchain GROUP...: sets $toolchain to its prefix. One named by $ATTN_TOOLCHAIN is left as it is.
use_toolchain() {
  [[ $(uname -s) == Linux ]] || die "libattn builds on Linux only"
  local cuda
  cuda=$(other_cuda) || exit
  # Each CUDA has a prefix of its own, so that a change of driver rebuilds everything.
  toolchain=${ATTN_TOOLCHAIN:-$PWD/.toolchain/env${cuda:+-cuda$cuda}}
  [[ -n ${ATTN_TOOLCHAIN-} ]] || install_groups "$toolchain" "$cuda" host "$@"

  # Activating the environment instead would add -march=nocona and an rpath to every build.
  local tools
  tools=$toolchain/bin/$(uname -m)-conda-linux-gnu
  [[ -x $tools-g++ ]] ||
    die "$toolchain has no ${tools##*/}-g++: ATTN_TOOLCHAIN must be made from environment.yml"
  export PATH=$toolchain/bin:$PATH CMAKE_PREFIX_PATH=$toolchain
  export CC=$tools-gcc CXX=$tools-g++ CUDAHOSTCXX=$tools-g++ CUDACXX=$toolchain/bin/nvcc
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  unset CUDA_HOME CUDA_PATH
}
