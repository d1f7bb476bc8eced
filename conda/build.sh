#!/usr/bin/env bash
# The build script of recipe.yaml. Conda's compilers set the variables, whose words are meant to be split.
# shellcheck disable=SC2086,SC2154
set -euo pipefail

# Of these rocks conda-forge has only lpeg, and that would bring OpenResty's LuaJIT in over the other.
install -D -m 644 others/lua-argparse/src/argparse.lua "$PREFIX/share/lua/5.1/argparse.lua"
mkdir -p "$PREFIX/lib/lua/5.1"
build_module() {
  $CC $CFLAGS $LDFLAGS -DNDEBUG -std=gnu99 -shared -I"$PREFIX/include/luajit-2.1" "${@:2}" -o "$PREFIX/lib/lua/5.1/$1.so"
}
sed -i 's/luaL_setfuncs/set_functions/' others/lua-cjson/lua_cjson.c # LuaJIT has one of its own
build_module cjson others/lua-cjson/{lua_cjson,strbuf,fpconv}.c
build_module lpeg others/lua-lpeg/*.c

# OpenBLAS by its name alone is the environment's.
cmake -S . -B build -G Ninja $CMAKE_ARGS -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_INSTALL_LIBDIR=lib \
  -DOPENBLAS_OPENMP=libopenblas.so.0 -DPOCKETFFT_INCLUDE_DIR="$PWD/others/pocketfft" \
  -DCMAKE_C_STANDARD_LIBRARIES=-liconv -DLUAJIT_PROGRAM="$PREFIX/bin/luajit"
cmake --build build --parallel "$CPU_COUNT"
cmake --install build
