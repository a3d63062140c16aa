cmake_minimum_required(VERSION 3.24)
project(tarry LANGUAGES CXX)

option(TARRY_EXTENSION "Build the Python extension, which needs PyTorch" ON)
option(TARRY_TESTS "Build the C++ tests, which need GoogleTest" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fopenmp-simd -fno-math-errno)

find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/ir/*.cpp src/runtime/*.cpp src/cpu/*.cpp
     src/hlo/*.cpp src/pjrt/*.cpp src/trace/*.cpp)
add_library(tarry_core STATIC ${core_sources})
target_include_directories(tarry_core PUBLIC src)
target_link_libraries(tarry_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set(standard_headers <algorithm> <functional> <map> <memory> <mutex> <optional> <span> <string>
                     <unordered_map> <vector>)
target_precompile_headers(tarry_core PRIVATE ${standard_headers})

if(TARRY_EXTENSION)
  include(cmake/extension.cmake)
endif()
if(TARRY_TESTS)
  target_compile_definitions(tarry_core PUBLIC _GLIBCXX_ASSERTIONS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
