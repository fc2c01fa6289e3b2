cmake_minimum_required(VERSION 3.20)
project(jax_cudnn_conv LANGUAGES CXX)

option(JAX_CUDNN_CONV_WERROR "Treat compiler warnings as errors" OFF)
option(JAX_CUDNN_CONV_TEST_HOOKS "Build tests/native into the module, as the tests need" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Every third-party header comes from a wheel in pyproject.toml's build requirements, so that a
# system CUDA is neither needed nor picked up.
function(wheel_include_dir result distribution folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${folder}'))"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()
wheel_include_dir(XLA_INCLUDE jaxlib jaxlib/include)
wheel_include_dir(CUDA_INCLUDE nvidia-cuda-runtime nvidia/cu13/include)
wheel_include_dir(CUDNN_INCLUDE nvidia-cudnn-jit-cu13 nvidia/cudnn_jit/include)
wheel_include_dir(FRONTEND_INCLUDE nvidia-cudnn-frontend include)

# NVRTC compiles the kernels at run time, so their text is embedded in the module.
file(GLOB KERNEL_FILES CONFIGURE_DEPENDS ffi/*/kernels/* ffi/*/*/kernels/*)
if(JAX_CUDNN_CONV_TEST_HOOKS)
  file(GLOB HOOK_FILES CONFIGURE_DEPENDS tests/native/*.cc)
  list(APPEND KERNEL_FILES "${PROJECT_SOURCE_DIR}/tests/native/kernels/example.cu")
endif()
foreach(path IN LISTS KERNEL_FILES)
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}" "${path}")
  string(REGEX REPLACE "^ffi/" "" name "${name}")
  file(READ "${path}" text)
  string(APPEND KERNEL_SOURCES "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/kernel_sources.inc CONTENT "@KERNEL_SOURCES@" @ONLY)

# The tuning cache holds compiled kernels, so its key must change with any edit, released or not.
file(GLOB_RECURSE NATIVE_FILES CONFIGURE_DEPENDS ffi/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${NATIVE_FILES})
foreach(path IN LISTS NATIVE_FILES)
  file(SHA256 "${path}" digest)
  string(SHA256 SOURCE_DIGEST "${SOURCE_DIGEST}${digest}")
endforeach()
string(SUBSTRING "${SOURCE_DIGEST}" 0 16 SOURCE_DIGEST)
file(CONFIGURE OUTPUT generated/build_id.h @ONLY
     CONTENT "constexpr char kBuildId[] = \"@SKBUILD_PROJECT_VERSION@+@SOURCE_DIGEST@\";\n")

list(FILTER NATIVE_FILES INCLUDE REGEX "\\.cc$")
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${NATIVE_FILES})
target_include_directories(_native PRIVATE ffi "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_include_directories(_native SYSTEM PRIVATE
  "${XLA_INCLUDE}" "${CUDA_INCLUDE}" "${CUDNN_INCLUDE}" "${FRONTEND_INCLUDE}")
target_compile_definitions(_native PRIVATE
  NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
# For most files, parsing these takes longer than the rest.
target_precompile_headers(_native PRIVATE
  <algorithm> <array> <atomic> <chrono> <cmath> <filesystem> <functional> <future> <list> <map>
  <memory> <mutex> <numeric> <optional> <random> <ranges> <set> <span> <sstream> <string> <vector>)
target_compile_options(_native PRIVATE
  -Wall -Wextra -Wshadow $<$<BOOL:${JAX_CUDNN_CONV_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
if(JAX_CUDNN_CONV_TEST_HOOKS)
  target_sources(_native PRIVATE ${HOOK_FILES})
  target_include_directories(_native PRIVATE .)
  target_compile_definitions(_native PRIVATE JCC_TEST_HOOKS)
endif()

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_conv)

# The module holds compiled code of these projects, so the wheel carries their licences and notices.
function(install_licences project pattern)
  file(GLOB found "${pattern}")
  if(NOT found)
    message(FATAL_ERROR "${project} has no licence at ${pattern}")
  endif()
  install(FILES ${found} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${project}")
endfunction()
install_licences(cudnn-frontend "${FRONTEND_INCLUDE}/../nvidia_cudnn_frontend-*/licenses/*")
install_licences(nlohmann-json "${FRONTEND_INCLUDE}/cudnn_frontend/thirdparty/nlohmann/LICENSE*")
install_licences(nanobind "${nanobind_DIR}/../../nanobind-*/licenses/*")
# nanobind's hash map has its licence only in a header's first comment.
file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" header)
string(REGEX MATCH "^[^#]*" licence "${header}")
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/robin-map/LICENSE" "${licence}")
install_licences(robin-map "${CMAKE_CURRENT_BINARY_DIR}/robin-map/LICENSE")
