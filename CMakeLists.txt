cmake_minimum_required(VERSION 3.24)
project(tarry LANGUAGES CXX)

option(TARRY_EXTENSION "Build the Python extension, which needs PyTorch" ON)
option(TARRY_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(TARRY_LIBTARRY_TESTS "Offer only the programs that test libtarry" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fopenmp-simd -fno-math-errno)
# Otherwise g++ fuses multiplications with additions on Arm, and results differ from x86's.
add_compile_options(-ffp-contract=off)

find_package(Threads REQUIRED)

# The engine is all that a compiled model needs.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/ir/*.cpp src/runtime/*.cpp src/cpu/*.cpp
     src/compiled/*.cpp)
add_library(tarry_engine STATIC ${engine_sources})
target_include_directories(tarry_engine PUBLIC src)
target_compile_options(tarry_engine PRIVATE -ffunction-sections -fdata-sections)
target_link_libraries(tarry_engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set(standard_headers <algorithm> <functional> <map> <memory> <mutex> <optional> <span> <string>
                     <unordered_map> <vector>)
target_precompile_headers(tarry_engine PRIVATE ${standard_headers})

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/hlo/*.cpp src/pjrt/*.cpp src/trace/*.cpp
     src/aot/*.cpp)
add_library(tarry_core STATIC EXCLUDE_FROM_ALL ${core_sources})
target_link_libraries(tarry_core PUBLIC tarry_engine)
target_precompile_headers(tarry_core PRIVATE ${standard_headers})

include(cmake/libtarry.cmake)
if(TARRY_EXTENSION)
  include(cmake/extension.cmake)
endif()
if(TARRY_TESTS)
  target_compile_definitions(tarry_engine PUBLIC _GLIBCXX_ASSERTIONS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/arm)
endif()
if(TARRY_TESTS OR TARRY_LIBTARRY_TESTS)
  add_subdirectory(tests/libtarry)
endif()
