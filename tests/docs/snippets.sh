#!/usr/bin/env bash
# snippets.sh LIBRARY: compiles every C block of the README and of docs/. One with a main function is
# also run. Any other is the body of a function, and may use the names in context.h.
set -euo pipefail
shopt -s nullglob
library=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

awk -v work="$work" '
  /^```/ { file = "" }
  file { print >file }
  /^```c$/ { file = work "/" ++count ".c"; printf "#line %d \"%s\"\n", FNR + 1, FILENAME >file }
' ./*.md docs/*.md

flags=(-std=c99 -pedantic -Wall -Wno-unused-variable -Werror -Iinclude)
snippets=("$work"/*.c)
for snippet in "${snippets[@]}"; do
  if grep -q '^int main(' "$snippet"; then
    "$CC" "${flags[@]}" "$snippet" "$library" -lm -o "$work/program"
    LD_LIBRARY_PATH=$(dirname "$library") "$work/program"
  else
    sed -i 's/\bcache\[/caches[/' "$snippet" # Some have one cache, and others one for each layer.
    { echo 'void snippet(void) {' && grep -v '^#include' "$snippet" && echo '}'; } |
      "$CC" "${flags[@]}" -include tests/docs/context.h -fsyntax-only -x c -
  fi
done
((${#snippets[@]} > 0))
echo "${#snippets[@]} snippets compile"
