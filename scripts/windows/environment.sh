# Sourced by scripts/environments.sh. Makes a Windows Python with llamapy in it, and runs that under Wine.
WINDOWS=$ENVS/windows
WINDOWS_SITE=$WINDOWS/python/Lib/site-packages
MINGW=x86_64-w64-mingw32-gcc-posix
CROSS_BUILD="-DCMAKE_TOOLCHAIN_FILE='$ROOT/scripts/windows/mingw.cmake'"
# pip reads a requirement's conditions for the system that it runs on, and so would leave colorama out.
WINDOWS_PACKAGES=("${TEST_TOOLS[@]}" colorama pcpp pexpect pycparser)

has_wine() {
    command -v wine >/dev/null && command -v ${MINGW/gcc/g++} >/dev/null
}

can_use_wine() {
    has_conda_client && [ "$(uname -sm)" = "Linux x86_64" ] && { has_wine || can_install_packages; }
}

# once STEP KEY COMMAND...: runs the command, unless it has run to its end under the same KEY.
once() {
    local stamp=$WINDOWS/.$1
    [ "$(cat "$stamp" 2>/dev/null)" = "$2" ] && return
    echo "Setting up $WINDOWS/$1" >&2
    rm -rf "$stamp" "${WINDOWS:?}/$1"
    mkdir -p "$WINDOWS"
    "${@:3}" >&2
    echo "$2" >"$stamp"
}

windows_python() {
    CONDA_SUBDIR=win-64 conda_environment "$WINDOWS/python" python=3.11
    $MINGW -shared -o "$WINDOWS/python/bcryptprimitives.dll" "$ROOT/scripts/windows/bcryptprimitives.c"
    local install=("$PYTHON" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade --target "$WINDOWS_SITE")
    local needed
    mapfile -t needed < <("$PYTHON" "$ROOT/scripts/requirements.py" core server)
    "${install[@]}" --platform win_amd64 --python-version 3.11 --only-binary :all: "${needed[@]}" "${WINDOWS_PACKAGES[@]}"
    "${install[@]}" --no-deps trl==$TRL
}

windows_engine() {
    CMAKE_ARGS="$CROSS_BUILD -DGGML_NATIVE=OFF -DGGML_RPC=ON -DGGML_OPENMP=OFF $QUICK_BUILD" "$PYTHON" -m pip install \
        --quiet --target "$WINDOWS/engine" --no-deps --no-binary llama-cpp-python --no-cache-dir llama-cpp-python==$PEER
    for name in libgcc_s_seh-1 libstdc++-6 libwinpthread-1; do
        cp "$($MINGW -print-file-name=$name.dll)" "$WINDOWS/engine/bin"
    done
}

# Only the built files are kept. The rest comes from the checkout, as in an editable install.
windows_shim() {
    LLAMAPY_ENGINE=$WINDOWS/engine CMAKE_ARGS=$CROSS_BUILD "$PYTHON" -m pip install --quiet --no-compile --no-deps \
        --target "$WINDOWS/shim" "$ROOT"
    find "$WINDOWS/shim/llamapy" -mindepth 1 -maxdepth 1 ! -name _lib ! -name native.py -exec rm -r {} +
}

# Sets TEST_PYTHON.
windows_environment() {
    has_wine || install_packages wine wine64 g++-mingw-w64-x86-64-posix
    export WINEPREFIX=$WINDOWS/wine WINEDEBUG=-all
    # numpy needs the C runtime that comes with Python. The next would ask to install .NET and a browser, or wait
    # in a debugger. With the last, every look at a file is a call to another process.
    export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=;mountmgr.sys=" LC_ALL=C.UTF-8
    [ "${HF_HUB_ETAG_TIMEOUT:-0}" -le 3600 ] || export HF_HUB_ETAG_TIMEOUT=3600 # a socket there takes no huge one
    export HF_HUB_DISABLE_SYMLINKS=1 # as for most users. Wine 8 says that it has made a link, and makes none.
    once engine "$PEER" windows_engine
    once python "3.11 ${WINDOWS_PACKAGES[*]} $TRL $("$PYTHON" "$ROOT/scripts/requirements.py" core server)" windows_python
    once shim "$PEER $(build_key)" windows_shim
    once wine 1 wine wineboot --init
    printf '%s\n' "Z:$ROOT" "Z:$WINDOWS/shim" "import wine_sockets; wine_sockets.install()" >"$WINDOWS_SITE/llamapy.pth"
    cp -u "$ROOT/scripts/windows/wine_sockets.py" "$WINDOWS_SITE"
    TEST_PYTHON=$ROOT/scripts/windows/python
    export LLAMAPY_WINDOWS_PYTHON=$WINDOWS/python/python.exe
}
