# OpenBLAS is opened on first use: here if this path still exists then, or else by its name.
find_file(OPENBLAS_OPENMP libopenblas.so.0 PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openblas-openmp
          NO_DEFAULT_PATH)
target_compile_definitions(tycho PRIVATE
                           TY_OPENBLAS_PATH="$<IF:$<BOOL:${OPENBLAS_OPENMP}>,${OPENBLAS_OPENMP},libopenblaso.so.0>")

find_path(SLEEF_INCLUDE_DIR sleef.h)
find_library(SLEEF_LIBRARY sleef)
if(SLEEF_INCLUDE_DIR AND SLEEF_LIBRARY)
  target_compile_definitions(tycho PRIVATE TY_HAVE_SLEEF)
  target_include_directories(tycho SYSTEM PRIVATE ${SLEEF_INCLUDE_DIR})
  target_link_libraries(tycho PRIVATE ${SLEEF_LIBRARY})
endif()

# The library itself holds the baseline build of simd/; see isa.h.
file(GLOB simd_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/simd/*.c)
set_source_files_properties(${simd_sources} PROPERTIES COMPILE_OPTIONS
                            "-O3;-fopenmp-simd;-fno-trapping-math;$<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>")
function(add_instruction_set name)
  add_library(simd_${name} OBJECT ${simd_sources})
  target_include_directories(simd_${name} PRIVATE $<TARGET_PROPERTY:tycho,INCLUDE_DIRECTORIES>)
  target_compile_definitions(simd_${name} PRIVATE TY_BUILD_${name}
                                                  $<TARGET_PROPERTY:tycho,COMPILE_DEFINITIONS>)
  target_compile_options(simd_${name} PRIVATE -mavx2 -mfma -mf16c ${ARGN})
  set_target_properties(simd_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(tycho PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(AVX2)
  add_instruction_set(AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  # This interleaves the steps of independent vectors.
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/simd/common_floats.c APPEND PROPERTY COMPILE_OPTIONS
               "$<$<C_COMPILER_ID:GNU>:-fschedule-insns>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  # Scheduled before they have registers, a kernel's loads all move to its top, and push its sums out to memory.
  set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-schedule-insns)
endif()

# The plug-ins of pocketfft.h. Debian 12 has pocketfft's header only as a part of gemmi's.
find_path(POCKETFFT_INCLUDE_DIR pocketfft_hdronly.h PATH_SUFFIXES pocketfft gemmi/third_party)
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # so that one installed later is found
elseif(POCKETFFT_INCLUDE_DIR)
  enable_language(CXX)
  include(GNUInstallDirs)
  function(add_fft_plugin name)
    add_library(${name} MODULE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/pocketfft.cpp)
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/core)
    target_include_directories(${name} SYSTEM PRIVATE ${POCKETFFT_INCLUDE_DIR})
    # Without contraction, a line gives the same bits alone as in a vector, and so on any number of threads.
    target_compile_options(${name} PRIVATE -O2 -g0 -ffp-contract=off -fno-sanitize=all ${ARGN})
    set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden CXX_COMPILER_LAUNCHER
                                                                          "${CMAKE_C_COMPILER_LAUNCHER}")
    # From C++17 on, it gives aligned_alloc sizes that are no multiple of the alignment, which sanitizers refuse.
    set_target_properties(${name} PROPERTIES CXX_STANDARD 14)
    install(TARGETS ${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endfunction()
  add_fft_plugin(tycho_fft)
  if(TARGET simd_AVX2)
    add_fft_plugin(tycho_fft_avx2 -mavx2)
  endif()
endif()
