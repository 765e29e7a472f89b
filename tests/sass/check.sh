#!/usr/bin/env bash
# check.sh CUOBJDUMP OBJECT...: reads Hopper kernels' machine code, which CI cannot run.
# ptxas 13.0 can give cp.async an odd-numbered descriptor register, which is an illegal instruction.
set -euo pipefail
cuobjdump=$1
shift
PATH=$(dirname "$cuobjdump"):$PATH
for object; do
  copies=$("$cuobjdump" -sass "$object" | grep LDGSTS)
  if grep -E 'desc\[UR[0-9]*[13579]\]' <<<"$copies"; then
    echo "$object has illegal copies"
    exit 1
  fi
done
echo "$# objects have only legal copies"
