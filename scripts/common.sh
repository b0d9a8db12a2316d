# shellcheck shell=bash
# Set-up that the scripts share. Everything goes into .venv and build/, except missing system packages.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${VENV:-$PWD/.venv}
python=$venv/bin/python

install_system_packages() {
  local missing=() package sudo=()
  command -v dpkg >/dev/null || return 0 # Elsewhere, the step that needs one says what is missing.
  for package in "$@"; do
    dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${missing[@]}" >/dev/null
}

install_python_packages() {
  "$python" -m uv pip install --quiet --compile-bytecode --python "$python" "$@"
}

# Makes the environment, from $PYTHON or else python3, with torch $TORCH or else the newest.
make_environment() {
  command -v c++ >/dev/null || install_system_packages g++
  if ! python3 -c 'import ensurepip, os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
    install_system_packages python3-dev python3-venv
  fi
  if ! "$python" -m uv --version >/dev/null 2>&1; then
    echo "Making $venv"
    "${PYTHON:-python3}" -m venv "$venv"
    "$python" -m pip install --quiet uv
  fi
  install_python_packages "torch${TORCH:+==$TORCH}" numpy
}

# Makes an environment around the torch of python3, from a folder of wheels.
make_offline_environment() {
  if [[ ! -d $1 ]]; then
    echo "$1 is missing. Run scripts/test-gpu --prepare where there is a network." >&2
    exit 1
  fi
  export PIP_NO_INDEX=1 PIP_FIND_LINKS=$1
  python3 -m venv "$venv"
  python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
    >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  "$python" -m pip install --quiet -r test/requirements.txt
}

# Prints the path of a Python such as 3.12 or 3.14t: the machine's, or else one from conda-forge.
find_python() {
  local prefix=$PWD/build/conda/$1
  PYENV_VERSION=$1:system "python$1" -c 'import sys; print(sys.executable)' 2>/dev/null && return
  [[ -e $prefix/bin/python ]] ||
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "python=${1%t}.*=*_cp${1/./}" >&2 || return
  echo "$prefix/bin/python"
}

torch_version() {
  "$python" -c 'import importlib.metadata as m; print(m.version("torch"))'
}

# The two ways in which a user installs the package. Each takes pip's options for the build.
install_from_wheel() {
  local wheel
  install_python_packages -r test/requirements.txt
  rm -rf "$venv/wheel"
  wheel=$("$python" scripts/wheel --wheel-dir "$venv/wheel" --no-build-isolation "$@")
  "$python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
}

install_from_source() {
  "$python" -m pip install --force-reinstall --no-deps "$@" .
}

# Builds and installs it, unless that has been done for these sources: install_package [WAY]
install_package() {
  local stamp folder=build/package-${venv##*/}
  stamp=$({
    find CMakeLists.txt pyproject.toml cmake include python scripts/wheel src third_party \
      -type f ! -name '*.pyc' -print0 | sort -z | xargs -0 cat
    torch_version
  } | sha256sum)
  if [[ $stamp != "$(cat "$venv/checked_nccl.stamp" 2>/dev/null)" ]]; then
    echo "Building checked_nccl, which takes a few minutes"
    rm -rf "$folder"
    "${1:-install_from_wheel}" --quiet --config-settings build-dir="$folder"
    echo "$stamp" >"$venv/checked_nccl.stamp"
  fi
}

torch_folder() {
  "$python" -c 'import importlib.util as u, os; print(os.path.dirname(u.find_spec("torch").origin))'
}

has_cuda_13() {
  [[ -e $(torch_folder)/../nvidia/cu13/include/cuda_runtime_api.h ]]
}

# Prints ON if there is a CUDA Toolkit and a CUDA build of torch, which checked_nccl::nccl needs.
can_build_for_cuda() {
  command -v nvcc >/dev/null && [[ -e $(torch_folder)/lib/libtorch_cuda.so ]] && echo ON || echo OFF
}

# Configures the torch-free layers and their tests: configure_cpp FOLDER [CMAKE OPTION]...
configure_cpp() {
  local folder=$1
  shift
  PATH=$venv/bin:$PATH cmake -S . -B "$folder" -G Ninja --log-level=WARNING \
    -DPython_EXECUTABLE="$python" -DCHECKED_NCCL_TORCH=OFF -DCHECKED_NCCL_TESTS=ON \
    -DCHECKED_NCCL_WERROR=ON "$@"
}

# The same, and builds them.
build_cpp() {
  configure_cpp "$@"
  "$venv/bin/ninja" -C "$1" --quiet -j "$(nproc)"
}

build_simulation() {
  configure_cpp build/simulation -DCMAKE_BUILD_TYPE=Release
  "$venv/bin/ninja" -C build/simulation --quiet -j "$(nproc)" simulation_tests
}

# Builds the software GPU for this environment's torch. Its headers come from NVIDIA's wheels.
build_softgpu() {
  if ! has_cuda_13; then
    echo "The software GPU needs PyPI's torch for CUDA 13, which is the default from 2.11." >&2
    exit 1
  fi
  install_python_packages -r softgpu/requirements.txt
  configure_cpp "$venv/softgpu" -DCHECKED_NCCL_{TORCH,SOFTGPU}=ON -DCHECKED_NCCL_TESTS=OFF \
    -DCMAKE_CXX_FLAGS=-O1 >/dev/null
  "$venv/bin/ninja" -C "$venv/softgpu" --quiet -j "$(nproc)" softgpu >&2
}

# Runs a command on it, with this environment's programs first on the path.
on_softgpu() {
  local variables
  mapfile -t variables <"$venv/softgpu/softgpu/environment"
  PATH=$venv/bin:$PATH env "${variables[@]}" "$@"
}

# Lets ccache use pip's compiled files for every other release build in a folder of build/, and for
# other environments. That takes the same compiler, flags, headers and CMake in all of them.
share_compiled_files() {
  local headers='import importlib, sys; print(importlib.import_module(sys.argv[1]).__path__[0] + "/include")'
  : "${CMAKE_ARGS:=-DCHECKED_NCCL_WERROR=ON \
    -DBOOST_INCLUDE_DIR='$("$python" -c "$headers" libboost_headers)' \
    -DJSON_INCLUDE_DIR='$("$python" -c "$headers" nlohmann_json)'}"
  : "${CMAKE_EXECUTABLE:=$("$python" -c 'import cmake; print(cmake.CMAKE_BIN_DIR)')/cmake}"
  export CMAKE_ARGS CMAKE_EXECUTABLE CCACHE_BASEDIR=$PWD CXX=${CXX:-c++}
}

install_test_tools() {
  install_system_packages ccache libgtest-dev libgmock-dev iproute2
  install_python_packages -r test/requirements.txt
  share_compiled_files
  # Ubuntu's Chromium is a snap. Where there is none, the tests of the HTML page are skipped.
  if grep -qsx ID=debian /etc/os-release; then
    install_system_packages chromium chromium-driver
  fi
}
