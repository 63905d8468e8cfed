cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(foveate VERSION ${version} LANGUAGES CXX)

option(FOVEATE_PYTHON "Build the Python extension" ${SKBUILD})
option(FOVEATE_TESTS "Build the C++ tests, with warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
include(cmake/build_time.cmake)

add_library(foveate_internal INTERFACE)
target_include_directories(foveate_internal INTERFACE ${PROJECT_SOURCE_DIR} include)
target_link_libraries(foveate_internal INTERFACE OpenMP::OpenMP_CXX)
target_compile_options(foveate_internal INTERFACE -Wall -Wextra $<$<BOOL:${FOVEATE_TESTS}>:-Werror>)

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS kernels/*.h kernels/*.cuh)
add_custom_command(
  OUTPUT embedded_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=embedded_headers.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake
  DEPENDS ${device_headers} cmake/embed_headers.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cpu/(vector_kernels\\.cpp|x86/.*)$")
add_library(foveate STATIC ${sources} embedded_headers.cpp)
add_library(foveate::foveate ALIAS foveate)
file(GLOB public_headers CONFIGURE_DEPENDS include/foveate/*.h)
target_sources(foveate PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
target_compile_features(foveate PUBLIC cxx_std_20)
target_link_libraries(foveate PRIVATE $<BUILD_INTERFACE:foveate_internal> OpenMP::OpenMP_CXX
                      Threads::Threads ${CMAKE_DL_LIBS})
precompile_headers(foveate)
# How the CPU's loops are optimised should not depend on their neighbours.
list(FILTER sources EXCLUDE REGEX "/src/cpu/[^/]*$")
compile_by_folder(foveate ${sources})

function(add_cpu_kernels isa source)
  add_library(foveate_${isa} OBJECT src/cpu/${source})
  target_link_libraries(foveate_${isa} PRIVATE foveate_internal)
  target_compile_definitions(foveate_${isa} PRIVATE FOVEATE_ISA=${isa})
  target_compile_options(foveate_${isa} PRIVATE
    -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -fwrapv ${ARGN})
  target_sources(foveate PRIVATE $<TARGET_OBJECTS:foveate_${isa}>)
endfunction()

add_cpu_kernels(baseline vector_kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512
             -mprefer-vector-width=512)
  add_cpu_kernels(avx2 vector_kernels.cpp -mavx2 -mfma -mtune=haswell)
  add_cpu_kernels(avx512 vector_kernels.cpp ${avx512})
  add_cpu_kernels(avx512_bf16 x86/pair_kernels.cpp ${avx512} -mavx512bf16)
  add_cpu_kernels(amx x86/amx.cpp)
endif()

include(cmake/install.cmake)

if(FOVEATE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE python/module.cpp python/sparse.cpp
                      python/calls.cpp python/pytorch.cpp
                      python/tensors.cpp python/tuning.cpp)
  target_link_libraries(_core PRIVATE foveate)
  target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
  precompile_headers(_core <nanobind/nanobind.h>)
  if(TARGET nanobind-static)
    get_target_property(nanobind_sources nanobind-static SOURCES)
    compile_by_folder(nanobind-static ${nanobind_sources})
  endif()
  install(TARGETS _core LIBRARY DESTINATION foveate COMPONENT python)
endif()

if(FOVEATE_TESTS)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2
                       FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
  # It stands in for the driver, by having its name, and for NVRTC.
  set(mock_folder ${PROJECT_BINARY_DIR}/mock)
  add_library(foveate_mock SHARED tests/mock/mock.cpp)
  target_link_libraries(foveate_mock PRIVATE foveate_internal)
  target_compile_definitions(foveate_mock INTERFACE FOVEATE_MOCK_FOLDER="${mock_folder}")
  set_target_properties(foveate_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${mock_folder})
  # It must be found before a real driver on LD_LIBRARY_PATH.
  target_link_options(foveate_mock INTERFACE LINKER:--disable-new-dtags)
  file(MAKE_DIRECTORY ${mock_folder})
  file(CREATE_LINK libcuda.so.1 ${mock_folder}/libnvrtc.so.13 SYMBOLIC)

  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/*_test.cpp)
  add_executable(foveate_tests ${tests})
  target_link_libraries(foveate_tests PRIVATE foveate foveate_internal foveate_mock
                        GTest::gtest_main)
  # Optimising them takes far longer than running them.
  target_compile_options(foveate_tests PRIVATE -O0)
  precompile_headers(foveate_tests <gtest/gtest.h>)
endif()
