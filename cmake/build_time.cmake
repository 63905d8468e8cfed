# Most of a file's time goes to the standard headers and their templates, so files share that work.
# With a compiler cache, each is compiled alone: otherwise the cache would rarely hit.

# Precompiles the usual standard headers, and any others given.
function(precompile_headers target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${ARGN}
      <algorithm> <array> <atomic> <bit> <cmath> <functional> <map> <memory> <mutex> <numeric>
      <optional> <span> <sstream> <string> <unordered_map> <variant> <vector>)
  endif()
endfunction()

# Compiles the given sources of each folder as one. Their private names must differ.
function(compile_by_folder target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    foreach(source IN LISTS ARGN)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endif()
endfunction()
