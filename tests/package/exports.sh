#!/usr/bin/env bash
# exports.sh LIBRARY HEADER: the library exports the header's functions and nothing else, needs only
# the C library, and has no rpath.
set -euo pipefail
library=$1 header=$2
export LC_ALL=C

declared=$(sed -nE 's/^ATTN_API .*\b(attn_[a-z_]+)\(.*/\1/p' "$header" | sort)
# Each function has a symbol version, which is a symbol too.
exported=$("$NM" --dynamic --defined-only --format=posix "$library" |
  sed -E '/^ATTN_[0-9.]+ A /d; s/(@@ATTN_[0-9.]+)? .*//' | sort)
[[ -n $declared ]]
diff --label declared --label exported -u <(echo "$declared") <(echo "$exported")

dynamic=$("$READELF" --dynamic "$library")
grep -qE 'SONAME.*\[libattn\.so\.0\]' <<<"$dynamic"
grep -q 'NEEDED.*libc\.so' <<<"$dynamic"
if grep -E 'NEEDED|RPATH|RUNPATH' <<<"$dynamic" | grep -vE '\[(lib(c|m|dl|rt|pthread)\.so|ld-linux)'; then
  echo "The library may need only the parts of glibc, and may have no rpath."
  exit 1
fi
