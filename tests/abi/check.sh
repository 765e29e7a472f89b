#!/usr/bin/env bash
# check.sh layout|program|abidiff LIBRARY: compares this tree with each release in this folder. A
# release's folder holds its header, its version script and a program, and never changes.
set -euo pipefail
check=$1 library=$(realpath "$2")
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
root=$here/../..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A header without its comments, with one declaration on each line.
declarations() {
  sed -zE 's:/\*([^*]|\*+[^*/])*\*+/::g' "$1" | grep -vE '^#|^extern' | tr -s ' \n' ' ' |
    sed -E 's/([;{]) */\1\n/g; s/^ //'
}

# stand_in INCLUDE MAP FILE: a library with the functions and types of a header, and no behaviour.
# It has the debug information that abidiff reads, which the real library does not ship.
stand_in() {
  {
    echo '#include <attn/attn.h>'
    declarations "$1/attn/attn.h" | sed -nE 's/^(ATTN_API .*);$/\1 { return 0; }/p'
  } >stand_in.c
  "$CC" -g -shared -fPIC -I"$1" stand_in.c -o "$3" -Wl,-soname,libattn.so.0,--version-script="$2"
}

# Every field keeps its offset, size and kind of type, and every constant its value.
check_layout() {
  {
    printf '%s\n' '#include <attn/attn.h>' '#include <stdio.h>' 'int main(void) {' \
      '#define TYPE(x) sizeof(x), __builtin_classify_type(x)' \
      '#define FIELD(s, f) printf(#s "." #f " %zu %zu %d\n", offsetof(s, f), TYPE(((s*)0)->f));' \
      '#define VALUE(name) printf(#name " %d\n", name);' 'VALUE(ATTN_MAX_PARTIALS)'
    declarations "$1/attn/attn.h" | awk '
      /^typedef struct .*\{$/ { name = $3; next }
      /^\}/ { name = "" }
      name { sub(/(\[.*)?;/, "", $NF); print "FIELD(" name ", " $NF ")" }
      { for (i = 1; i < NF; ++i) if ($i ~ /^ATTN_/ && $(i + 1) == "=") print "VALUE(" $i ")" }'
    echo '}'
  } >layout.c
  "$CC" -I"$1" layout.c -o released
  "$CC" -I"$root/include" layout.c -o current
  ./released >released.txt
  grep -q '^attn_run_args.workspace 8 8 ' released.txt
  grep -qx 'ATTN_VERDICT_REJECTED 2' released.txt
  ./current | diff -u --label released --label current released.txt -
  echo "$(wc -l <released.txt) fields and constants are as in ${1##*/}"
}

# The program is compiled and linked as it was then, and runs with today's library.
check_program() {
  stand_in "$1" "$1/exports.map" libattn.so
  "$CC" -std=c99 -I"$1" "$1/program.c" -o program -L. -lattn
  LD_LIBRARY_PATH=$(dirname "$library") ./program
}

check_abidiff() {
  command -v abidiff >/dev/null || { echo "Skipped: abidiff is not installed." && exit 77; }
  stand_in "$1" "$1/exports.map" released.so
  stand_in "$root/include" "$root/cmake/exports.map" current.so
  printf '%s\n' '[suppress_type]' 'type_kind = struct' 'has_data_member_inserted_at = end' >growth
  abidiff --no-added-syms --suppressions growth released.so current.so
  # The real library's name, symbols and symbol versions.
  abidiff --no-added-syms released.so "$library"
}

for release in "$here"/*/; do "check_$check" "${release%/}"; done
