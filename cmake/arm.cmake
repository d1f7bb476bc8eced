# The toolchain of tool/on-arm, which has unpacked the libraries for Arm in TYCHO_ARM_SYSTEM.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)

set(CMAKE_FIND_ROOT_PATH $ENV{TYCHO_ARM_SYSTEM})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)
set(ENV{PKG_CONFIG_SYSROOT_DIR} $ENV{TYCHO_ARM_SYSTEM})
set(ENV{PKG_CONFIG_LIBDIR} $ENV{TYCHO_ARM_SYSTEM}/usr/lib/aarch64-linux-gnu/pkgconfig)

# This build is only for tests, and should be quick. The vector kernels set their own level.
add_compile_options(-O0)
