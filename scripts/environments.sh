# Sourced by the other scripts. Makes virtual environments in the user's cache, outside the checkout.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
ENVS=${LLAMAPY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/llamapy}/environments
PYTHON=${PYTHON:-python3}
LAVAPIPE=26 PEER=0.3.38 TRL=1.20.0
QUICK_BUILD="-DCMAKE_PROJECT_INCLUDE='$ROOT/scripts/quick_build.cmake'"
TEST_TOOLS=(anthropic httpx hypothesis openai pytest pytest-asyncio pytest-timeout pytest-xdist soundfile 'tokenizers<1')
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# Few of the installed modules are ever imported, so each is compiled when it first is.
unset PYTHONDONTWRITEBYTECODE

has_conda_client() {
    command -v micromamba mamba conda >/dev/null
}

# conda_environment PREFIX PACKAGES...
conda_environment() {
    "$(command -v micromamba mamba conda | head -n 1)" create --yes --quiet --prefix "$1" \
        --override-channels --channel conda-forge "${@:2}" >&2
}

can_install_packages() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null
}

install_packages() {
    echo "Installing $*" >&2
    apt-get update -qq && apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# A checksum of all that the shim and the mirror are built from.
build_key() {
    (cd "$ROOT" && cat pyproject.toml CMakeLists.txt native/*.* native/attention/* vendor/*.cmake scripts/generate_mirror.py | cksum)
}

# environment NAME KEY PIP_ARGUMENTS...: installs into $ENVS/NAME, unless that was done under the same KEY.
environment() {
    local folder=$ENVS/$1 key=$2
    shift 2
    [ "$(cat "$folder/.key" 2>/dev/null)" = "$key" ] && return
    echo "Setting up $folder" >&2
    rm -f "$folder/.key"
    [ -x "$folder/bin/pip" ] || "$PYTHON" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet --no-compile "$@" >&2
    echo "$key" >"$folder/.key"
}

# llamapy_environment NAME ENGINE [EXTRAS] [PACKAGES...]: this checkout, editable, on ENGINE ("" for the default route).
llamapy_environment() {
    LLAMAPY_ENGINE=$2 environment "$1" "$ROOT $2 ${CMAKE_ARGS:-} $(build_key)" --editable "$ROOT${3:-}" "${@:4}"
}

# llama-cpp-python builds the pinned commit, tuned for this host, and its site-packages is an engine prefix.
# Each build takes several minutes. pinned_engine NAME CMAKE_OPTIONS sets ENGINE_PREFIX.
pinned_engine() {
    CMAKE_ARGS="$2 $QUICK_BUILD" environment "$1" "$PEER $2" \
        --no-binary llama-cpp-python --no-cache-dir llama-cpp-python==$PEER
    ENGINE_PREFIX=$("$ENVS/$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
}

# The engine as a default install builds it.
tuned_engine() {
    pinned_engine engine "-DGGML_RPC=ON -DGGML_OPENMP=OFF"
}

# The benchmark's peer, as its users build it, which is with OpenMP.
peer_environment() {
    pinned_engine peer "-DGGML_RPC=ON"
}

# Gives conda-forge's engine two Vulkan devices on any Linux machine, through Mesa's software driver.
use_software_gpus() {
    local prefix=$ENVS/lavapipe-$LAVAPIPE
    if [ ! -e "$prefix/.complete" ]; then
        echo "Setting up $prefix" >&2
        rm -rf "$prefix"
        conda_environment "$prefix" "mesa-lavapipe=$LAVAPIPE"
        touch "$prefix/.complete"
    fi
    export VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
    # With cooperative matrices, this driver computes NaN.
    export GGML_VK_VISIBLE_DEVICES=0,0 GGML_VK_DISABLE_COOPMAT=1
}

can_use_software_gpus() {
    has_conda_client && [ "$(uname -s)" = Linux ]
}

# The server's page is tested in it. Only root can install it, and without it those tests are skipped.
browser() {
    if ! command -v chromedriver >/dev/null && can_install_packages; then
        install_packages chromium chromium-driver
    fi
}

# test_environment fallback|tuned|vulkan|windows. Vulkan's is the fallback's environment, with two GPUs.
test_environment() {
    case $1 in
        fallback) llamapy_environment fallback conda-forge '[test]' ;;
        tuned) tuned_engine && llamapy_environment tuned "$ENGINE_PREFIX" '[test]' ;;
        vulkan)
            test_environment fallback
            use_software_gpus
            export LP_NUM_THREADS=0 # the test models are so small that the driver's threads only slow them
            return
            ;;
        windows)
            windows_environment
            return
            ;;
        *) echo "unknown lane $1: choose fallback, tuned, vulkan or windows" >&2 && exit 2 ;;
    esac
    TEST_PYTHON=$ENVS/$1/bin/python
    chat_templates "$1"
}

# The tests read trl's. Its dependencies would bring PyTorch.
chat_templates() {
    "$ENVS/$1/bin/python" -c "import importlib.metadata as m; assert m.version('trl') == '$TRL'" 2>/dev/null ||
        "$ENVS/$1/bin/python" -m pip install --quiet --no-deps trl==$TRL >&2
}

# floors_environment NAME EXTRAS NEEDS...: what `requirements.py` lists for NEEDS is at its lowest version.
floors_environment() {
    local lowest
    mapfile -t lowest < <("$PYTHON" "$ROOT/scripts/requirements.py" --lowest "${@:3}")
    tuned_engine && llamapy_environment "$1" "$ENGINE_PREFIX" "$2" "${lowest[@]}" "${TEST_TOOLS[@]}"
    chat_templates "$1"
}

# The tuned engine, beside PyTorch, Ray and other libraries, which are too heavy for the tests.
comparison_environment() {
    peer_environment && tuned_engine && llamapy_environment compare "$ENGINE_PREFIX" '[lm-eval,server]'
    "$ENVS/compare/bin/python" -m pip install --quiet torch==2.13.0 transformers==5.27.1 accelerate 'ray[data]' \
        hypothesis pytest pytest-asyncio pytest-timeout anthropic openai soundfile peft langchain-community \
        llama-index-core haystack-ai instructor outlines dspy sentence-transformers ipykernel nbclient \
        llm txtai kani lm-format-enforcer aiohttp duckdb duckdb-engine fastmcp langdetect litellm pdftext pg8000 \
        'rerankers[api,flashrank]' sqlmodel-slim wtpsplit-lite >&2
    # Without their dependency on llama-cpp-python, for which llamapy stands in, or RAGLite's on an old numpy.
    "$ENVS/compare/bin/python" -m pip install --quiet --no-deps llama-index-llms-llama-cpp llama-cpp-haystack \
        llm-gguf llm-llama-cpp llama-cpp-agent raglite >&2
    chat_templates compare
}

source "$ROOT/scripts/windows/environment.sh"
