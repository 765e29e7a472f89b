# The pinned toolchain that ./dev installs.
name: libattn
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cuda-cudart-static
  - cuda-cuobjdump
  - cuda-nvdisasm
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - ccache
  - cmocka=2.0.1
  - flatbuffers=25.12.19
  - swig=4.5
  - dlpack=1.3
  - libhwy=1.4
  - nlohmann_json
  - clang-tools=22
