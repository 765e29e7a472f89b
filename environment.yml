# The pinned toolchain. ./dev installs only the groups that a command needs, and beside a
# driver before 580 it takes CUDA 12.8.
name: libattn
channels:
  - conda-forge
dependencies:
  # group: host
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake=4
  - ninja=1
  - ccache=4
  - cmocka=2.0.1
  - libhwy=1.4
  - nlohmann_json=3
  - cli11=2.7.2
  - flatbuffers=25.12.19
  # group: cuda
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cuda-cudart-static
  - cuda-cuobjdump
  - cuda-nvdisasm
  # group: test
  - pkg-config
  - swig=4.5
  - dlpack=1.3
  # group: lint
  - clang-tools=22
  - clang-22
  - libcurand-dev
  - shellcheck=0.11
  # group: python
  - python=3.10
  # group: cargo
  - rust=1.95
  # group: go
  - go=1.26
