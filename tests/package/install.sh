#!/usr/bin/env bash
# install.sh BUILD cmake|pkg-config shared|static: installs the build, moves it, and runs a project
# from outside the tree that finds that library with that tool.
set -euo pipefail
build=$1 finder=$2 linkage=$3
target=attn package=attn
[[ $linkage == shared ]] || target=attn_static package=attn-static
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$CMAKE" --install "$build" --prefix "$work/first"
prefix=$work/moved
mv "$work/first" "$prefix"
cp -r "$(dirname "${BASH_SOURCE[0]}")/consumer" "$work"
cd "$work/consumer"

if [[ $finder == cmake ]]; then
  "$CMAKE" -S . -B . -DCMAKE_PREFIX_PATH="$prefix" -DLIBRARY="attn::$target"
  "$CMAKE" --build .
else
  command -v pkg-config >/dev/null || { echo "Skipped: pkg-config is not installed." && exit 77; }
  PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name attn.pc)")
  export PKG_CONFIG_PATH
  read -ra flags <<<"$(pkg-config --cflags --libs "$package")"
  "$CC" -std=c99 -pedantic -Wall -Wextra -Werror consumer.c -o consumer "${flags[@]}" \
    -Wl,-rpath,"$(pkg-config --variable=libdir attn)"
fi
if [[ -e $build/attn ]]; then "$prefix/bin/attn" info; fi
[[ $linkage == shared ]] || rm -r "$prefix"
./consumer
