# shellcheck shell=bash
# The linters of the C, C++, CUDA and shell sources. Source this from the repository's root.

# Files that git tracks or would track, less generated ones.
sources() {
  local file
  git ls-files --cached --others --exclude-standard -- "$@" ':!bindings/go/internal/sys' |
    while IFS= read -r file; do [[ ! -f $file ]] || echo "$file"; done
}

for_each_file() {
  xargs --delimiter='\n' --no-run-if-empty "$@"
}

lint_format() {
  sources '*.[ch]' '*.cpp' '*.cu' '*.cuh' '*.hip' | for_each_file clang-format --dry-run --Werror
}

lint_shell() {
  sources | for_each_file grep -IlE '^#!.*\bbash$|^# shellcheck shell=' |
    for_each_file shellcheck --external-sources
}

# compiled BUILD: every file that a build folder compiles.
compiled() {
  sed -nE 's/^ *"file": "(.*)",?$/\1/p' "$1/compile_commands.json" | sort -u
}

# lint_host BUILD TOOLCHAIN: g++ finds the toolchain's headers unasked, and clang does not.
lint_host() {
  compiled "$1" | grep -E '\.(c|cpp)$' |
    for_each_file --max-args=1 --max-procs="$(jobs_count)" clang-tidy --quiet -p "$1" \
      --extra-arg="-idirafter$2/include"
}

# lint_cuda BUILD TOOLCHAIN: clang cannot read nvcc's flags, so it gets its own. The generated files
# KERNEL_ARGUMENTS.cu differ only in template arguments, and each kernel's first stands for them all.
lint_cuda() {
  local cuda
  cuda=$(echo "$2"/targets/*-linux)
  compiled "$1" | grep '\.cu$' |
    awk -v build="$1/" '{ key = $0; if (index(key, build) == 1) sub(/_[^\/]*$/, "", key) } !seen[key]++' |
    for_each_file --max-procs="$(jobs_count)" -I{} clang-tidy --quiet {} -- -x cuda -std=c++20 \
      --cuda-host-only --cuda-path="$cuda" --cuda-gpu-arch=sm_90a -nocudalib \
      -Wno-unknown-cuda-version -I. -Iinclude -I"$1/generated" -isystem "$cuda/include/cccl" \
      -idirafter "$2/include"
}
