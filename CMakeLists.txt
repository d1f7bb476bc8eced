cmake_minimum_required(VERSION 3.18)
project(tycho VERSION 0.2.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -fno-math-errno
                    -fno-semantic-interposition)
add_compile_definitions(_GNU_SOURCE)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_compile_options(-fsigned-char) # as on x86-64
endif()

set(TYCHO_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(TYCHO_SANITIZE)
  add_compile_options(-fsanitize=${TYCHO_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  set(CMAKE_C_FLAGS_RELEASE "-O1")
  # ThreadSanitizer ignores fences; ours only keep a sleeping thread from missing its call.
  if(CMAKE_C_COMPILER_ID STREQUAL GNU AND TYCHO_SANITIZE STREQUAL thread)
    add_compile_options(-Wno-tsan)
  endif()
  add_link_options(-fsanitize=${TYCHO_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED luajit)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core/*.c)
add_library(tycho SHARED ${core_sources})
target_include_directories(tycho PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core>"
                                        "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>")
target_link_libraries(tycho PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
# Threads run the library's destructors as they end, which may be after the Lua state has closed it.
target_link_options(tycho PRIVATE -Wl,-Bsymbolic-functions -Wl,-z,nodelete)

# A folder of the core with libraries or generated files of its own says so in its own build.cmake.
file(GLOB core_parts CONFIGURE_DEPENDS core/*/build.cmake)
foreach(part ${core_parts})
  include(${part})
endforeach()

# Instrumented and unrolled, the vector kernels would take minutes to compile. So those for AVX-512, which come
# from the same source, go unchecked, and ThreadSanitizer sees none: they take no locks and start no threads.
if(TYCHO_SANITIZE)
  set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
  if(TYCHO_SANITIZE STREQUAL thread)
    set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all -g0)
  elseif(TARGET simd_AVX512)
    target_compile_options(simd_AVX512 PRIVATE -fno-sanitize=all -g0)
  endif()
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS lua/binding/*.c)
add_library(binding OBJECT ${binding_sources})
set_target_properties(binding PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(binding PRIVATE core core/include)
target_include_directories(binding SYSTEM PRIVATE ${LUAJIT_INCLUDE_DIRS})
add_library(native MODULE)
target_link_libraries(native PRIVATE binding tycho m ${CMAKE_DL_LIBS})
# A closing Lua state unloads its modules before it finalizes tensors that other finalizers made.
target_link_options(native PRIVATE -Wl,-z,nodelete)
set_target_properties(native PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY lua/tycho)

include(cmake/onnx.cmake)
include(cmake/exports.cmake)
include(cmake/install.cmake)
