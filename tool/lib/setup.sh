# shellcheck shell=bash
# What the scripts in tool/ share: installing packages, building, and pointing LuaJIT at this tree.
# Messages go to standard error. TYCHO_BUILD names another build folder; when it is first made, CC and CFLAGS apply.
# TYCHO_SANITIZE=address,undefined or =thread builds and runs with those sanitizers, in a folder of their own.

root=$(cd -P "${BASH_SOURCE[0]%/*}/../.." && pwd)
build=${TYCHO_BUILD:-build}${TYCHO_SANITIZE:+-${TYCHO_SANITIZE%%,*}}
[[ $build == /* ]] || build=$root/$build

say() { echo "tycho: $*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# An unpacked bundle brings all it needs.
in_bundle() { [[ -x $root/runtime/bin/luajit ]]; }

# Prints "package purpose" for each package of the groups.
packages_of() {
  local group rest
  while read -r group rest; do
    if [[ " $* " == *" $group "* ]]; then echo "$rest"; fi
  done <"$root/tool/packages.txt"
}

list_packages() {
  say "install these with your system's package manager (Debian's names come first):"
  packages_of "$@" | sed -E 's/^([^ ]+) /  \1: /' >&2
}

missing_packages() {
  local name
  packages_of "$@" | while read -r name _; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] || echo "$name"
  done
}

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
  ((EUID == 0)) || command=(sudo "${command[@]}")
  "${command[@]}" >&2
}

install_missing() {
  local missing name
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) && ! have sudo; then
    say "as root, run: apt-get install ${missing[*]}"
    return 0
  fi
  say "installing ${missing[*]}"
  apt_get update || true
  if ! apt_get install -y --no-install-recommends "${missing[@]}" </dev/null; then
    # Debian's relatives lack a package or two: take the rest.
    for name in "${missing[@]}"; do
      apt_get install -y --no-install-recommends "$name" </dev/null || say "could not install $name"
    done
  fi
  rm -f "$build/built" # the build may find more libraries now
}

packages_checked() {
  local group
  for group; do
    [[ $build/packages.$group -nt $root/tool/packages.txt ]] || return 1
    [[ ! /var/lib/dpkg/status -nt $build/packages.$group ]] || return 1
  done
}

check_packages() {
  local group
  if have apt-get && have dpkg-query; then
    install_missing "$@"
  else
    list_packages "$@"
  fi
  for group; do touch "$build/packages.$group"; done
}

is_built() {
  [[ -f $build/built && $(<"$build/built") == "$root" ]] &&
    [[ -z $(find "$root"/{CMakeLists.txt,cmake,core,lua/binding} -newer "$build/built" -print -quit) ]]
}

configure() {
  local options=(-G Ninja)
  if have ccache; then options+=(-DCMAKE_C_COMPILER_LAUNCHER=ccache); fi
  if [[ -n ${TYCHO_SANITIZE:-} ]]; then options+=("-DTYCHO_SANITIZE=$TYCHO_SANITIZE"); fi
  if ! grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$build/CMakeCache.txt"; then
    rm -rf "$build/CMakeCache.txt" "$build/CMakeFiles" # the tree was moved
  fi
  if ! cmake -S "$root" -B "$build" "${options[@]}" >"$build/configure.log" 2>&1; then
    cat "$build/configure.log" >&2
    list_packages build run
    die "could not configure the build"
  fi
}

compile() {
  # Stamped with the start, so that a file edited meanwhile still counts as stale.
  echo "$root" >"$build/building"
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  if [[ ! -f $build/built || $(<"$build/built") != "$root" || ! -f $build/build.ninja ]]; then
    say "building"
    configure
  fi
  if ! ninja -C "$build" -j "$(nproc)" >"$build/build.log" 2>&1; then
    grep -v '^\[[0-9]*/[0-9]*\]' "$build/build.log" >&2
    die "the build failed"
  fi
  if grep -q 'warning:' "$build/build.log"; then grep -v '^\[[0-9]*/[0-9]*\]' "$build/build.log" >&2; fi
  mv "$build/building" "$build/built"
}

# Runs a command while no other script works in the build folder.
locked() {
  mkdir -p "$build"
  {
    if have flock; then flock 9; fi
    "$@" 9>&-
  } 9>"$build/lock"
}

need_packages() { packages_checked "$@" || locked check_packages "$@"; }

compile_if_stale() { is_built || compile; }

# A sanitizer must load before all else. A copy of luajit that asks for it does that and, unlike LD_PRELOAD, leaves
# other programs alone.
make_sanitized_luajit() {
  local runtime
  runtime=$(ldd "$build/libtycho.so" | awk '/lib[at]san/ { print $3 }')
  install -D "$(command -v luajit)" "$build/bin/luajit.new"
  patchelf --add-needed "${runtime:?the build has no sanitizer}" "$build/bin/luajit.new"
  mv "$build/bin/luajit.new" "$build/bin/luajit"
}

use_sanitizers() {
  need_packages sanitize
  [[ -x $build/bin/luajit ]] || locked make_sanitized_luajit
  export TYCHO_CPU_ISA=${TYCHO_CPU_ISA:-avx2} # the widest vector kernels that are instrumented
  export PATH=$build/bin:$PATH LUA_INIT=@$root/tool/lib/close_on_exit.lua
  # The leak check misreads glibc's thread-local blocks when it tracks them, and crashes.
  export ASAN_OPTIONS=${ASAN_OPTIONS:-allocator_may_return_null=1:quarantine_size_mb=64:intercept_tls_get_addr=0}
  export LSAN_OPTIONS=${LSAN_OPTIONS:-suppressions=$root/tool/lib/leaks.txt:print_suppressions=0}
  export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
  export TSAN_OPTIONS=${TSAN_OPTIONS:-halt_on_error=1:allocator_may_return_null=1}
}

# Installs the build packages and those of the given groups, builds, and sets Lua's search paths.
set_up() {
  local lua="$root/lua/?.lua;$root/lua/?/init.lua"
  if in_bundle; then
    export PATH=$root/runtime/bin:$PATH
    export LUA_PATH="$lua;$root/runtime/lua/?.lua;$root/runtime/lua/?/init.lua;${LUA_PATH:-;}"
    export LUA_CPATH="$root/runtime/lua/?.so;${LUA_CPATH:-;}"
    if [[ -d $root/runtime/data ]]; then export TYCHO_DATA=${TYCHO_DATA:-$root/runtime/data}; fi
  else
    need_packages build "$@"
    is_built || locked compile_if_stale
    if [[ -n ${TYCHO_SANITIZE:-} ]]; then use_sanitizers; fi
    export LUA_PATH="$lua;${LUA_PATH:-;}" LUA_CPATH="$build/lua/?.so;${LUA_CPATH:-;}"
  fi
}
