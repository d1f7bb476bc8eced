# For rattler-build. tool/conda runs it, and fills the folder TYCHO_CONDA_SOURCES with what conda-forge lacks.
package:
  name: tycho
  version: ${{ env.get("TYCHO_VERSION") }}

source:
  - path: ..
  - path: ${{ env.get("TYCHO_CONDA_SOURCES") }}
    target_directory: others
    use_gitignore: false

build:
  script: build.sh

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - sysroot_${{ target_platform }} 2.28.*
    - cmake
    - ninja
    - pkg-config
    - protobuf-c
  host:
    - dlpack
    - libiconv # its header comes with the others, and hides the C library's
    - libjpeg-turbo
    - libpng
    - luajit
    - openmpi
    - protobuf-c
    - sleef
    - zlib
  ignore_run_exports:
    from_package:
      - openmpi
  run:
    - __glibc >=2.28
    - luajit
    - ${{ pin_compatible("protobuf-c") }}
    - ${{ pin_compatible("sleef") }}
    # Opened on first use:
    - cairo
    - libcurl
    - libedit
    - libopenblas * *openmp*
    - libsndfile
    - libutf8proc
    - libwebp-base
    - mpg123
    - if: x86_64
      then: onednn 3.* omp_*
    - openssl 3.*
    - pcre2
    - soxr
    - zeromq
  run_constraints:
    - ${{ pin_compatible("openmpi") }}

# In a fresh environment, and a folder that has only these files.
tests:
  - files:
      source:
        - examples/train.lua
        - spec/tool/small_fashion_mnist.lua
    script:
      - tycho doctor | tee doctor.txt
      - grep -q "No faults found" doctor.txt
      - test -z "$(grep ^missing doctor.txt | grep -vE 'CUDA|MPI|NCCL')"
      - luajit spec/tool/small_fashion_mnist.lua images
      - luajit examples/train.lua --data images --epochs 1 --batch-size 32
      - test -s model.safetensors

about:
  summary: A neural network framework with a C core, scripted from LuaJIT
  license: MIT AND BSD-3-Clause
  license_file:
    - LICENSE
    - others/lua-argparse/LICENSE
    - others/lua-cjson/LICENSE
    - others/lua-lpeg/lpeg.html
    - others/pocketfft/pocketfft_hdronly.h
