// Shows why the shim has no thread_local with a destructor. In a library that is loaded at run time, MinGW frees a
// thread's variables before it runs their destructors. Build it beside that compiler's three runtime libraries:
//
//     x86_64-w64-mingw32-g++-posix -shared thread_local.cpp -o example.dll
//     python -c "import ctypes, os; print(ctypes.CDLL(os.path.abspath('example.dll')).count_too_late())"
//
// It should print 0. With MinGW 10 under Wine 8, it prints 100.
#include <windows.h>

namespace {

int n_too_late = 0;
thread_local bool is_in_use = false;  // once it has been freed, a look at it makes a new one

struct Variable {
    Variable() { is_in_use = true; }
    ~Variable() { n_too_late += !is_in_use; }
};

DWORD WINAPI use(void *) {
    thread_local Variable variable;
    return 0;
}

}  // namespace

extern "C" __declspec(dllexport) int count_too_late() {
    for (int i = 0; i < 100; ++i) {
        WaitForSingleObject(CreateThread(nullptr, 0, use, nullptr, 0, nullptr), INFINITE);
    }
    return n_too_late;
}
