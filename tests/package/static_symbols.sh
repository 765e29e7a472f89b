#!/usr/bin/env bash
# static_symbols.sh ARCHIVE LIBRARY: the archive defines what the shared library exports and no name
# that a program could have too, and it needs no C++ or CUDA runtime.
set -euo pipefail
archive=$1 library=$2
export LC_ALL=C

names() { "$NM" --format=posix "$@" | sed -E '/:$/d; /^(ATTN_|libattn\.)/d; s/[@ ].*//' | sort; }

diff --label shared --label static -u <(names --dynamic --defined-only "$library") \
  <(names --extern-only --defined-only "$archive")
if "$NM" --format=posix --undefined-only "$archive" | grep -E '^(_Z|_*cu|__gxx)\S* U'; then
  echo "The archive may need only the C library."
  exit 1
fi
