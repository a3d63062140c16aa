# libtarry, its headers and CMake package, and tarry-run. A wheel has them within `tarry_runtime`.

if(SKBUILD)
  set(prefix "tarry_runtime/")
  set(program_folder "${SKBUILD_SCRIPTS_DIR}")
else()
  set(prefix "")
  set(program_folder bin)
endif()

add_library(tarry_c_api OBJECT src/libtarry/c_api.cpp)
target_link_libraries(tarry_c_api PUBLIC tarry_engine)

# Only the C API is exported, so a process may hold this and the extension's copy of the engine.
set(exports "${PROJECT_SOURCE_DIR}/src/libtarry/exports.map")
add_library(tarry SHARED)
target_link_libraries(tarry PRIVATE tarry_c_api tarry_engine)
# Threads keep scratch memory whose destructors are in the library, so it is never unloaded.
target_link_options(tarry PRIVATE "LINKER:--gc-sections,--version-script=${exports},-z,nodelete")
target_include_directories(tarry INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src/libtarry/include>"
                                           "$<INSTALL_INTERFACE:${prefix}include>")
add_library(tarry::tarry ALIAS tarry)

# It has the engine within it, so that it works wherever it is copied.
add_executable(tarry-run src/libtarry/tarry_run.cpp src/libtarry/npy.cpp)
target_link_libraries(tarry-run PRIVATE tarry_c_api tarry_engine)
target_link_options(tarry-run PRIVATE "LINKER:--gc-sections")

install(TARGETS tarry EXPORT tarry LIBRARY DESTINATION "${prefix}lib")
install(TARGETS tarry-run RUNTIME DESTINATION "${program_folder}")
install(DIRECTORY src/libtarry/include/ DESTINATION "${prefix}include")
install(EXPORT tarry NAMESPACE tarry:: FILE tarryConfig.cmake DESTINATION "${prefix}lib/cmake/tarry")
