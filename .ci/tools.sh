# shellcheck shell=bash
# What CI needs beyond Debian's packages. It is kept in the user's cache, and installed when it is missing.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/tycho-ci
export PATH=$PATH:$tools/linters/bin:$tools/checkers/bin
export TYCHO_PYTHON=${TYCHO_PYTHON:-$tools/python/bin/python}

conda_create() {
  have micromamba || die "CI takes ${*:2} from conda-forge: install micromamba"
  rm -rf "$1"
  micromamba create --yes --quiet --channel conda-forge --prefix "$@" >&2
}

has_modules() {
  "$TYCHO_PYTHON" -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@" 2>/dev/null
}

# The independent implementations that specs compare Tycho with. A Python that the user names is left as it is.
install_references() {
  [[ $TYCHO_PYTHON == "$tools"/* ]] || return 0
  has_modules torch torchvision numpy PIL safetensors ||
    conda_create "$tools/python" python=3.12 pip pytorch-cpu=2.13 torchvision numpy pillow safetensors
  has_modules onnx onnxruntime tensorboard timm transformers peft ||
    "$TYCHO_PYTHON" -m pip install --quiet 'onnx==1.24.*' 'onnxruntime==1.32.*' tensorboard timm 'transformers==5.27.*' 'peft==0.22.*'
  has_modules nbclient || "$TYCHO_PYTHON" -m pip install --quiet 'jupyter_client==8.10.*' 'nbclient==0.11.*'
  has_modules expecttest || "$TYCHO_PYTHON" -m pip install --quiet 'expecttest==0.3.*' # for PyTorch's own samples
  has_modules gguf || "$TYCHO_PYTHON" -m pip install --quiet 'gguf==0.19.*'
  has_modules sentence_transformers || "$TYCHO_PYTHON" -m pip install --quiet 'sentence-transformers==6.3.*'
}

install_linters() {
  { have stylua && have lua-language-server; } ||
    conda_create "$tools/linters" stylua=2.5.2 lua-language-server=3.17.1
  if ! { have ruff && have mypy; }; then
    python3 -m venv "$tools/checkers"
    "$tools/checkers/bin/pip" install --quiet 'ruff==0.17.*' 'mypy==2.5.*'
  fi
}

# Unpacked, not installed: that would start a server, and replace Debian's LuaJIT with OpenResty's.
install_nginx() {
  export TYCHO_TEST_NGINX=$tools/nginx
  [[ ! -d $TYCHO_TEST_NGINX ]] || return 0
  local packages=(nginx libnginx-mod-http-{lua,ndk} lua-resty-{core,lrucache} libluajit2-5.1-2 libpcre3) file folder
  mkdir -p "$tools" && folder=$(mktemp -dp "$tools")
  (cd "$folder" && { apt-get -qq download "${packages[@]}" || { apt_get update && apt-get -qq download "${packages[@]}"; }; })
  for file in "$folder"/*.deb; do dpkg -x "$file" "$folder"; done
  mv "$folder" "$TYCHO_TEST_NGINX"
}

# Without a CUDA toolkit, NVIDIA's wheel has the compiler; Tycho finds it through VIRTUAL_ENV.
install_nvrtc() {
  [[ ! -e ${CUDA_HOME:-/usr/local/cuda}/lib64/libnvrtc.so ]] || return 0
  export VIRTUAL_ENV=$tools/nvrtc
  [[ -x $VIRTUAL_ENV/bin/pip ]] || python3 -m venv "$VIRTUAL_ENV"
  "$VIRTUAL_ENV/bin/pip" install --quiet 'nvidia-cuda-nvrtc==13.0.*'
}
