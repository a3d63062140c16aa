# Programs that test libtarry. test_native_programs.py runs them, and `make fuzz` the second.
enable_language(C)
add_executable(api_test EXCLUDE_FROM_ALL api_test.c)
set_target_properties(api_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(api_test PRIVATE tarry::tarry)

add_executable(fuzz_loader EXCLUDE_FROM_ALL fuzz_loader.cpp)
target_link_libraries(fuzz_loader PRIVATE tarry_engine)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  target_compile_definitions(fuzz_loader PRIVATE TARRY_LIBFUZZER)
  target_link_options(fuzz_loader PRIVATE -fsanitize=fuzzer)
endif()

# So that clang-tidy sees the example.
add_executable(generate EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/standalone/generate.cpp")
target_link_libraries(generate PRIVATE tarry::tarry)
