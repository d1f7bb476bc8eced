rockspec_format = "3.0"
package = "tycho"
version = "scm-1"

-- `luarocks make` builds the checkout and ignores this; tool/rock writes a copy that names the repository.
source = { url = "git+file://." }

description = {
  summary = "A neural network framework with a C core, scripted from LuaJIT",
  detailed = [[Further libraries are optional, and are opened on first use: libopenblas for float64 matmuls and,
    with its LAPACK, linear algebra; libdnnl for some convolutions; libpcre2-8 and libutf8proc for tokenizers; libcurl
    and OpenSSL's libcrypto for downloads; libzmq and libcrypto for the Jupyter kernel; libsndfile, libmpg123 and libsoxr
    for audio; libwebpdemux for WebP; libcairo for PNG plots; libedit for the REPL. A GPU needs NVRTC, cuBLAS and cuDNN,
    with cuSOLVER for linear algebra, cuFFT for Fourier transforms and NCCL for several GPUs.
    These are used if the build finds them: libjpeg, libpng, SLEEF, protobuf-c, MPI, DLPack's header, and for Fourier
    transforms on the CPU a C++ compiler with pocketfft's header. `tycho doctor` names each one that is missing.]],
  license = "MIT",
}

supported_platforms = { "linux" }

-- LuaRocks may itself run on plain Lua 5.1: CMake finds LuaJIT's headers either way.
dependencies = { "lua == 5.1", "argparse >= 0.7", "lua-cjson >= 2.1", "lpeg >= 1.0" }

build = {
  type = "command",
  build_command = [[cmake -S . -B build.luarocks -DTYCHO_INSTALL_C_FILES=OFF \
    -DCMAKE_INSTALL_PREFIX="$(PREFIX)" -DCMAKE_INSTALL_BINDIR="$(BINDIR)" \
    -DCMAKE_INSTALL_LIBDIR="$(LIBDIR)/tycho" -DTYCHO_INSTALL_LUA_LIBDIR="$(LIBDIR)" \
    -DTYCHO_INSTALL_LUADIR="$(LUADIR)" && cmake --build build.luarocks --parallel `nproc`]],
  install_command = "cmake --install build.luarocks",
}

-- LuaRocks' wrapper would start its own interpreter, not LuaJIT.
deploy = { wrap_bin_scripts = false }
