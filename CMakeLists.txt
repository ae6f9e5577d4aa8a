# Gets an engine, generates its mirror, builds the shim, and installs them beside the package.
cmake_minimum_required(VERSION 3.21...3.31)
project(llamapy LANGUAGES C CXX)

include(vendor/engine.cmake)

# Not find_package: the engine's CMake package asks for every SDK that it was built with.
find_path(engine_include llama.h PATHS "${ENGINE_PREFIX}" PATH_SUFFIXES include include/llama
          NO_DEFAULT_PATH NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
if(NOT engine_include)
  message(FATAL_ERROR "${ENGINE_PREFIX} is not a llama.cpp install prefix: it has no include/llama.h.")
endif()
find_file(mtmd_header mtmd.h PATHS "${engine_include}" "${ENGINE_PREFIX}/include"
          NO_DEFAULT_PATH NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
set(names llama ggml ggml-base)
if(mtmd_header)
  list(APPEND names mtmd)
endif()
foreach(name IN LISTS names)
  find_library(${name}_library ${name} PATHS "${ENGINE_PREFIX}"
               PATH_SUFFIXES lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}" "lib/${CMAKE_LIBRARY_ARCHITECTURE}/llama"
               NO_DEFAULT_PATH NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
  if(NOT ${name}_library OR ${name}_library MATCHES "\\.a$" AND NOT ${name}_library MATCHES "\\.dll\\.a$")
    if(name STREQUAL "mtmd")
      set(mtmd_header "")
      continue()
    endif()
    message(FATAL_ERROR "${ENGINE_PREFIX} has no shared ${name} library. Build it with BUILD_SHARED_LIBS=ON.")
  endif()
  list(APPEND engine_libraries "${${name}_library}")
  get_filename_component(folder "${${name}_library}" DIRECTORY)
  list(APPEND engine_folders "${folder}")
endforeach()
list(REMOVE_DUPLICATES engine_folders)
if(NOT mtmd_header)
  message(WARNING "${ENGINE_PREFIX} has no libmtmd, so llamapy will take no images or audio.")
  set(mirror_options --no-mtmd)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
set(mirror "${CMAKE_BINARY_DIR}/native.py")
set(table "${CMAKE_BINARY_DIR}/mirror.inc")
add_custom_command(
  OUTPUT "${mirror}" "${table}"
  COMMAND Python::Interpreter "${CMAKE_SOURCE_DIR}/scripts/generate_mirror.py"
          "${engine_include}" "${ENGINE_PREFIX}/include" --python "${mirror}" --table "${table}" ${mirror_options}
  DEPENDS scripts/generate_mirror.py native/llamapy.h "${engine_include}/llama.h"
  VERBATIM)

add_library(llamapy SHARED
  native/attention/attention.cpp native/attention/plan.cpp native/attention/task.cpp
  native/batch.cpp native/guard.cpp native/intercept.cpp native/kernels.cpp native/layout.cpp native/log.cpp
  native/lookup.cpp native/model.cpp native/nan_watch.cpp native/platform.cpp native/pool.cpp native/row.cpp
  native/sampler.cpp native/speed.cpp native/worker.cpp "${table}")
include(native/attention/kernels.cmake)
target_compile_features(llamapy PRIVATE cxx_std_17)
target_include_directories(llamapy PRIVATE "${CMAKE_BINARY_DIR}")
target_include_directories(llamapy SYSTEM PRIVATE "${engine_include}" "${ENGINE_PREFIX}/include")
target_compile_definitions(llamapy PRIVATE LLAMA_SHARED GGML_SHARED)
if(mtmd_header)
  target_sources(llamapy PRIVATE native/media.cpp)
  target_compile_definitions(llamapy PRIVATE LLAMAPY_MTMD)
endif()
target_link_libraries(llamapy PRIVATE ${engine_libraries} Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(llamapy PROPERTIES PREFIX lib CXX_VISIBILITY_PRESET hidden)
if(MSVC)
  # The default, /EHsc, assumes that C functions never throw. The engine's do.
  target_compile_options(llamapy PRIVATE /EHs /EHc- /bigobj /wd4996)
else()
  target_compile_options(llamapy PRIVATE -Wall -Wextra -Wno-deprecated-declarations)
  # Without these, its loops are not vectorized.
  set_source_files_properties(native/kernels.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # RPATH outranks LD_LIBRARY_PATH, where another llama.cpp may be; RUNPATH does not.
  target_link_options(llamapy PRIVATE "LINKER:--disable-new-dtags,--no-undefined,--no-as-needed")
  # That holds only for a library's own dependencies, so the backends that libggml needs become ours too.
  file(STRINGS "${ggml_library}" backends REGEX "^libggml-[a-z0-9_-]+\\.so[.0-9]*$")
  get_filename_component(folder "${ggml_library}" DIRECTORY)
  foreach(backend IN LISTS backends)
    if(EXISTS "${folder}/${backend}")
      target_link_libraries(llamapy PRIVATE "${folder}/${backend}")
    endif()
  endforeach()
endif()

# The lines of engine.txt, for llamapy/_util/library.py: the route, the prefix, the hash of a library that we do not
# own, whether the fallback came unasked, and the folder of the GPU toolkit's programs.
if(ENGINE_ROUTE STREQUAL "source")
  install(DIRECTORY "${ENGINE_PREFIX}/" DESTINATION llamapy/_lib/engine USE_SOURCE_PERMISSIONS
          PATTERN cmake EXCLUDE PATTERN pkgconfig EXCLUDE PATTERN "*.py" EXCLUDE)
  set(rpath "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/engine/lib")
  file(WRITE "${CMAKE_BINARY_DIR}/engine.txt" "source\nengine\n\n\n${ENGINE_TOOLKIT}\n")
else()
  set(rpath "${engine_folders}")
  if(WIN32)
    # What was linked is only the import library. MinGW starts a DLL's name with "lib", and MSVC does not.
    find_file(llama_dll NAMES llama.dll libllama.dll PATHS "${ENGINE_PREFIX}/bin" REQUIRED
              NO_DEFAULT_PATH NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
    set(llama_library "${llama_dll}")
  endif()
  file(SHA256 "${llama_library}" hash)
  file(WRITE "${CMAKE_BINARY_DIR}/engine.txt" "${ENGINE_ROUTE}\n${ENGINE_PREFIX}\n${hash}\n${ENGINE_UNASKED}\n")
endif()
set_target_properties(llamapy PROPERTIES INSTALL_RPATH "${rpath}")

install(TARGETS llamapy LIBRARY DESTINATION llamapy/_lib RUNTIME DESTINATION llamapy/_lib)
install(FILES "${CMAKE_BINARY_DIR}/engine.txt" DESTINATION llamapy/_lib)
# Why the build passed over a GPU that it found, for llamapy/_safe/unused_gpu.py.
install(FILES "${GPU_PROBLEMS}" DESTINATION llamapy/_lib OPTIONAL)
# This engine's own mirror takes the place of the committed one, which is the pin's.
install(FILES "${mirror}" DESTINATION llamapy)
