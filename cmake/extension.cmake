# The extension module, built against the PyTorch that is installed. Its paths are asked for
# directly, because PyTorch's own CMake package wants a CUDA toolkit for a CUDA wheel.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/installed_torch.py"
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
# Two OpenMP runtimes in a process would each start a thread per core, so PyTorch's own is linked.
target_compile_options(_C PRIVATE -fopenmp)
file(GLOB torch_openmp "${torch_root}/lib/libgomp*.so*" "${torch_root}/../torch.libs/libgomp*.so*")
if(torch_openmp)
  target_link_libraries(_C PRIVATE ${torch_openmp})
else()
  target_link_options(_C PRIVATE -fopenmp)
endif()
target_link_directories(_C PRIVATE "${torch_root}/lib")
target_link_libraries(_C PRIVATE tarry_core c10 torch_cpu torch_python)

file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${torch_version}\"\n")
install(TARGETS _C LIBRARY DESTINATION _tarry)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_for.py" DESTINATION _tarry)
