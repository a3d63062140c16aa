include("${PROJECT_SOURCE_DIR}/cmake/googletest.cmake")

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tarry_tests ${test_sources})
target_link_libraries(tarry_tests PRIVATE tarry_core GTest::gtest_main)
target_precompile_headers(tarry_tests PRIVATE ${standard_headers} <gtest/gtest.h>)
add_test(NAME tarry_tests COMMAND tarry_tests)
