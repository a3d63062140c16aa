# The extension module, built against whichever PyTorch the building Python has. Its paths are
# asked for directly, because PyTorch's own CMake package wants a CUDA toolkit for a CUDA wheel.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -W ignore -c
          "import torch; print(torch.__path__[0], torch.__version__.split('+')[0], sep=';', end='')"
  OUTPUT_VARIABLE torch_facts COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 torch_root)
list(GET torch_facts 1 torch_version)

file(GLOB_RECURSE extension_sources CONFIGURE_DEPENDS src/aten/*.cpp src/python/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${extension_sources})
target_include_directories(_C SYSTEM PRIVATE "${torch_root}/include"
                                             "${torch_root}/include/torch/csrc/api/include")
target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
target_precompile_headers(_C PRIVATE src/aten/precompiled.h)
# Each file would spend most of its time on the same headers, so each folder is compiled as one.
foreach(source IN LISTS extension_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
endforeach()
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# OpenMP resolves to the runtime that PyTorch has already loaded.
target_compile_options(_C PRIVATE -fopenmp)
target_link_options(_C PRIVATE -fopenmp)
target_link_directories(_C PRIVATE "${torch_root}/lib")
target_link_libraries(_C PRIVATE tarry_core c10 torch_cpu torch_python)

file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${torch_version}\"\n")
install(TARGETS _C LIBRARY DESTINATION _tarry)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_for.py" DESTINATION _tarry)
