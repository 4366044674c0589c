# cmake -B build -DCMAKE_PREFIX_PATH=<where groupmm is installed> [-DRUNTIME=cuda or hip]
cmake_minimum_required(VERSION 3.18)
project(multi_tensor_gemm LANGUAGES CXX)

set(RUNTIME cpu CACHE STRING "Whose memory and stream the example uses: cpu, cuda or hip")
find_package(groupmm 0.1 REQUIRED)

add_executable(multi_tensor_gemm main.cpp multi_tensor_gemm.cpp)
target_compile_features(multi_tensor_gemm PRIVATE cxx_std_17)
target_link_libraries(multi_tensor_gemm PRIVATE groupmm::groupmm)

if(RUNTIME STREQUAL cuda)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(multi_tensor_gemm PRIVATE CUDA::cudart)
  target_compile_definitions(multi_tensor_gemm PRIVATE USE_CUDA)
elseif(RUNTIME STREQUAL hip)
  find_package(hip REQUIRED)
  target_link_libraries(multi_tensor_gemm PRIVATE hip::host)
  target_compile_definitions(multi_tensor_gemm PRIVATE USE_HIP)
elseif(NOT RUNTIME STREQUAL cpu)
  message(FATAL_ERROR "RUNTIME is ${RUNTIME}, but must be cpu, cuda or hip")
endif()
