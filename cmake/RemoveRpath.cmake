# cmake -DFILE=<binary> -P RemoveRpath.cmake
# conda's compiler gives all that it links an rpath into the toolchain.
file(RPATH_REMOVE FILE ${FILE})
