# Builds for 64-bit Windows with Debian's MinGW.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)

# MinGW 10 lacks these, which ggml uses. A process's struct has the same fields as a thread's.
add_compile_definitions(
  THREAD_POWER_THROTTLING_STATE=PROCESS_POWER_THROTTLING_STATE
  THREAD_POWER_THROTTLING_CURRENT_VERSION=1
  THREAD_POWER_THROTTLING_EXECUTION_SPEED=1)
# It does not align the stack for wide vectors.
add_compile_options(-Wa,-muse-unaligned-vector-move)
# The lane shows nothing about speed, and this compiles in half the time.
set(CMAKE_C_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "")
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "")
