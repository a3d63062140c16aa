include("${PROJECT_SOURCE_DIR}/cmake/googletest.cmake")

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tarry_tests ${test_sources})
# The tests' own code is not worth optimising, and installing the extension should not wait for it.
target_compile_options(tarry_tests PRIVATE -O0)
if(TARRY_EXTENSION)
  set_target_properties(tarry_tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
target_link_libraries(tarry_tests PRIVATE tarry_core GTest::gtest_main)
# The tests of generated code compile it with llvmlite.
find_package(Python REQUIRED COMPONENTS Interpreter)
target_compile_definitions(tarry_tests PRIVATE TARRY_PYTHON="${Python_EXECUTABLE}"
                           TARRY_LINKER="${CMAKE_CXX_COMPILER}"
                           TARRY_COMPILER_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/compiler.py")
target_precompile_headers(tarry_tests PRIVATE ${standard_headers} <gtest/gtest.h>)
set_target_properties(tarry_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
add_test(NAME tarry_tests COMMAND tarry_tests)
