cmake_minimum_required(VERSION 3.24)
project(onnx_ops_kernels LANGUAGES CXX)

option(ONNX_OPS_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(ONNX_OPS_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT ONNXRUNTIME_HEADERS)
  message(FATAL_ERROR "ONNX Runtime's headers were not found. Set CMAKE_PREFIX_PATH to a release archive's folder, "
                      "or to an environment with conda-forge's onnxruntime-cpp: see docs/kernels.md.")
endif()

add_library(kernels MODULE src/register.cc src/reduce.cc src/reduce_cpu.cc src/order_cpu.cc src/repeat_cpu.cc)
target_include_directories(kernels SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
# No fused multiply-add, so that every processor gives the same bits.
set(flags -Wall -Wextra -ffp-contract=off -fno-trapping-math -fopenmp-simd)
target_compile_options(kernels PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
set_target_properties(kernels PROPERTIES PREFIX "" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(kernels PRIVATE LINKER:-z,nodelete)  # the runtime unloads it with a session's options
endif()

if(ONNX_OPS_SANITIZE)
  target_compile_options(kernels PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(kernels PRIVATE -fsanitize=address,undefined)
elseif(ONNX_OPS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(CMAKE_CUDA_COMPILER)
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # later devices compile the PTX of 9.0 on loading
  endif()
  enable_language(CUDA)
  target_sources(kernels PRIVATE src/reduce_cuda.cu src/order_cuda.cu src/repeat_cuda.cu src/join_cuda.cu)
  target_compile_definitions(kernels PRIVATE ONNX_OPS_CUDA)
  set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 17
                                           CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
endif()

install(TARGETS kernels DESTINATION onnx_ops_kernels)
