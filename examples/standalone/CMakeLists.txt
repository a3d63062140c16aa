cmake_minimum_required(VERSION 3.24)
project(generate LANGUAGES CXX)

find_package(tarry REQUIRED)

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_17)
target_link_libraries(generate PRIVATE tarry::tarry)
