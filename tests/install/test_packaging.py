"""Each way to install, into a clean environment outside the checkout. None contacts upstream."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, run, script, user
from serving import Server

import llamapy
from llamapy._util.library import load as load_library

pytestmark = pytest.mark.one_engine

MAIN_JOB = """
    with llamapy.Model(path) as model, model.context() as alice, model.context() as bob:
        chat = [{"role": "user", "content": "Capital of France?"}]
        assert all("Paris" in context.generate(chat, temperature=0).text for context in (alice, bob))
    print(llamapy.engine().route, llamapy.engine().prefix.is_relative_to(sys.prefix))
"""
SEE = """
    import numpy
    chat = [{"role": "user", "content": [{"type": "image", "image": numpy.zeros((9, 9))}]}]
    assert llamapy.Model(path).context().generate("a", max_tokens=1, ignore_eos=True).tokens
    try:
        llamapy.Model(path, mmproj=sys.argv[2]).context().generate(chat, max_tokens=1)
        print("saw it")
    except llamapy.LoadError as error:
        print(error)
        try:
            llamapy.Model(path).chat_tokens(chat)
        except ValueError as error:
            print(error)
"""
# Stands in for llama.cpp's source: it installs an engine that is already built, and notes its options.
STAND_IN = """
cmake_minimum_required(VERSION 3.21)
project(stand_in NONE)
if(GGML_CUDA AND "$ENV{BROKEN_CUDA}")
  message(FATAL_ERROR "unsupported compiler")
endif()
if(GGML_CUDA AND EXISTS ${CMAKE_SOURCE_DIR}/kernel.cu)
  enable_language(CXX)
  find_package(CUDAToolkit)
  set(CMAKE_CUDA_ARCHITECTURES 90)
  enable_language(CUDA)
  add_library(kernel kernel.cu)
  set_target_properties(kernel PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
  target_link_libraries(kernel PRIVATE CUDA::cudart)
  install(TARGETS kernel DESTINATION lib)
endif()
get_cmake_property(names CACHE_VARIABLES)
foreach(name IN LISTS names)
  file(APPEND ${CMAKE_BINARY_DIR}/options.txt "${name}=${${name}}\\n")
endforeach()
file(APPEND ${CMAKE_BINARY_DIR}/options.txt "epoch=$ENV{SOURCE_DATE_EPOCH}\\n")
install(FILES ${CMAKE_BINARY_DIR}/options.txt edition.txt DESTINATION .)
install(DIRECTORY include/ ggml/include/ DESTINATION include)
if(LLAMA_BUILD_MTMD)
  install(FILES tools/mtmd/mtmd.h DESTINATION include)
endif()
install(DIRECTORY lib DESTINATION .)
"""


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CMAKE_ARGS", "LLAMAPY_ENGINE", "LLAMAPY_SOURCE", "LLAMAPY_REF", "LLAMAPY_PORTABLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LLAMAPY_REPOSITORY", str(tmp_path / "unreachable"))


def commit(folder):
    for words in (["init"], ["add", "-A"], ["commit", "-m", "Test"]):
        run("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words)
    return run("git", "-C", folder, "rev-parse", "HEAD").stdout.strip()


@pytest.fixture
def clone(tmp_path):
    """The working tree's files, as a repository of their own."""
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").stdout.splitlines():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "clone" / name)
    commit(tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def upstream(tmp_path):
    """A repository of the stand-in, with the tag "old" and then a newer commit."""
    engine, folder = llamapy.engine(), tmp_path / "up stream"
    if engine.route == "conda-forge":
        pytest.skip("this engine's libraries cannot leave their environment")
    shutil.copytree(
        engine.prefix / "include",
        folder / "ggml/include",
        ignore=shutil.ignore_patterns("llama*", "mtmd*", "site"),
    )
    for part in ("include", "lib", "tools/mtmd"):
        (folder / part).mkdir(parents=True)
    shutil.copy(engine.prefix / "include/llama.h", folder / "include")
    shutil.copy(engine.prefix / "include/mtmd.h", folder / "tools/mtmd")
    for library in load_library().path.parent.glob("lib*.so*"):
        shutil.copy(library, folder / "lib")
    for name, text in {"CMakeLists.txt": STAND_IN, "LICENSE": "The engine's", "edition.txt": "old"}.items():
        (folder / name).write_text(text)
    commit(folder)
    run("git", "-C", folder, "tag", "old")
    (folder / "edition.txt").write_text("new")
    commit(folder)
    return folder


def this_engine():
    return {"LLAMAPY_ENGINE": str(llamapy.engine().prefix)}


def build(clone, kind, **options):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", "dist", clone, **options)
    return next(Path("dist").glob("*")).absolute()


def install(what, version=None, env=None):
    """Returns the new environment's Python."""
    base, chosen = f"python{version}" if version else sys.executable, {"PYENV_VERSION": version or ""}
    if (
        not shutil.which(base)
        or subprocess.run([base, "-V"], env=os.environ | chosen, capture_output=True).returncode
    ):
        pytest.skip(f"{base} is not installed")
    run(base, "-m", "venv", "venv", env=chosen)
    run("venv/bin/pip", "install", "--no-compile", what, env=env)
    return Path("venv/bin/python").absolute()


EXTRAS = {"server": "server", "langchain": "langchain", "llama-index": "llama_index", "lm-eval": "lm_eval"}
README = "".join(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8")))


def check_with_no_extras(python):
    assert "Paris" in run(python, "-c", README).stdout
    run(python, "-c", "import llamapy.llama_cpp")
    for extra, module in EXTRAS.items():
        said = run(python, "-c", f"import llamapy.{module}", status=1).stderr
        assert said.endswith(f'pip install ".[{extra}]"\n')
    (line,) = run(python.with_name("llamapy"), "server", "model.gguf", status=1).stderr.splitlines()
    assert line.endswith('pip install ".[server]"')


def check_the_server(python, smol_q8):
    with Server(smol_q8.path, python=python) as server:
        assert server.openai.chat.completions.create(model="", messages=user("a"), max_tokens=1).choices
        assert all("page" in server.http.get(path).raise_for_status().text for path in ("/", "/page.js"))


def check_with_each_extra(python, source, smol_q8):
    """Each extra is added to those before it, and is used at once."""
    uses = {
        "langchain": "llamapy.langchain.ChatLlamapy(model=path, max_tokens=2).invoke('a').text",
        "llama_index": "llamapy.llama_index.Llamapy(model=path, max_tokens=2).complete('a').text",
        "lm_eval": "llamapy.lm_eval.LlamapyLM(path).tok_encode('a')",
    }
    for extra, module in EXTRAS.items():
        run(python, "-m", "pip", "install", "--no-compile", f"llamapy[{extra}] @ {source}", env=this_engine())
        if module in uses:
            source_code = f"import sys, llamapy.{module}\npath = sys.argv[1]\nassert {uses[module]}"
            run(python, "-c", source_code, smol_q8.path)
        else:
            check_the_server(python, smol_q8)
    assert "Paris" in run(python, "-c", README).stdout


def test_a_wheel_on_the_oldest_python(clone, smol_q8):
    wheel = build(clone, "wheel", env=this_engine())
    names = zipfile.ZipFile(wheel).namelist()
    assert "llamapy/py.typed" in names
    assert any(name.endswith("dist-info/licenses/LICENSE") for name in names)
    python = install(wheel, "3.10")
    assert script(MAIN_JOB, smol_q8.path, python=python).stdout == "prefix False\n"
    assert "Paris" in run("venv/bin/llamapy", "run", smol_q8.path, "Capital of France?", "--temp", "0").stdout
    check_with_no_extras(python)


@pytest.mark.before_release
def test_each_extra_on_the_oldest_python(clone, smol_q8):
    wheel = build(clone, "wheel", env=this_engine())
    check_with_each_extra(install(wheel, "3.10"), wheel.as_uri(), smol_q8)


@pytest.mark.before_release
def test_an_sdist_on_a_new_python(clone, smol_q8):
    python = install(build(clone, "sdist"), "3.13", this_engine())
    assert script(MAIN_JOB, smol_q8.path, python=python).stdout == "prefix False\n"


@pytest.mark.before_release
def test_a_git_url_falls_back_when_upstream_is_out_of_reach(clone, smol_q8):
    if not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        pytest.skip("the fallback engine needs a conda client")
    python = install(f"git+{clone.as_uri()}")
    for folder in (".", clone):  # in the second, the checkout shadows the installed package
        source = f"import sys, llamapy\npath = sys.argv[1]\n{textwrap.dedent(MAIN_JOB)}"
        done = run(python, "-W", "always::RuntimeWarning", "-c", source, smol_q8.path, cwd=folder)
        assert (done.stdout, done.stderr.count("runs on conda-forge's build")) == ("conda-forge False\n", 1)


@pytest.mark.before_release
def test_a_git_url_with_extras(clone, smol_q8):
    python = install(f"llamapy[server,langchain] @ git+file://localhost{clone}", env=this_engine())
    assert "Paris" in run(python, "-c", f"import llamapy.langchain\n{README}").stdout
    check_the_server(python, smol_q8)


@pytest.mark.before_release
def test_a_fetched_engine_gets_the_options_and_is_bundled(clone, upstream, smol_q8, seeing_files):
    env = {"LLAMAPY_REPOSITORY": upstream.as_uri(), "LLAMAPY_REF": "old", "LLAMAPY_PORTABLE": "1"}
    wheel = build(clone, "wheel", env=env | {"CMAKE_ARGS": "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=80;90"})
    bundled = zipfile.Path(wheel, "llamapy/_lib/engine/")
    assert [(bundled / name).read_text() for name in ("edition.txt", "LICENSE")] == ["old", "The engine's"]
    expected = {"GGML_CUDA=ON", "CMAKE_CUDA_ARCHITECTURES=80;90", "BUILD_SHARED_LIBS=ON", "GGML_RPC=ON"}
    expected |= {"GGML_OPENMP=OFF", "LLAMA_BUILD_TOOLS=OFF", "GGML_CPU_ALL_VARIANTS=ON", "GGML_NATIVE=OFF"}
    assert expected <= set((bundled / "options.txt").read_text().splitlines())
    shutil.rmtree(upstream)
    python = install(wheel)
    assert script(MAIN_JOB, smol_q8.path, python=python).stdout == "source True\n"
    assert script(SEE, *seeing_files("idefics3"), python=python).stdout == "saw it\n"


@pytest.mark.before_release
def test_an_engine_without_libmtmd_takes_text_alone(clone, upstream, seeing_files):
    env = {"LLAMAPY_SOURCE": str(upstream), "CMAKE_ARGS": "-DLLAMA_BUILD_MTMD=OFF"}
    said = script(SEE, *seeing_files("idefics3"), python=install(clone, env=env)).stdout
    assert said.count("built without libmtmd") == 2


def configure(clone, *options, status=0, **env):
    command = [shutil.which("cmake"), "-S", clone, "-B", "build", f"-DPython_EXECUTABLE={sys.executable}"]
    return " ".join(run(*command, *options, env=env, status=status).stderr.split())


@pytest.mark.parametrize("where", ["variable", "vendor"])
def test_source_from_a_folder(clone, upstream, where):
    if where == "vendor":
        upstream.rename(clone / "vendor/llama.cpp")
    configure(clone, LLAMAPY_SOURCE=str(upstream) if where == "variable" else "")
    assert Path("build/engine/prefix/edition.txt").read_text() == "new"


def test_a_toolkit_outside_the_loaders_path_and_a_reproducible_build(clone, upstream):
    given = ["NCCL_ROOT=/nccl", "CMAKE_SHARED_LINKER_FLAGS=-L/toolkit"]
    options = [f"-D{each}" for each in [*given, "CMAKE_INSTALL_RPATH=/a;/b"]]
    configure(clone, *options, LLAMAPY_SOURCE=str(upstream), SOURCE_DATE_EPOCH="1")
    expected = {*given, "CMAKE_INSTALL_RPATH_USE_LINK_PATH=ON", "epoch="}
    expected.add("CMAKE_INSTALL_RPATH=$ORIGIN;$ORIGIN/../lib;/a;/b")
    assert expected <= set(Path("build/engine/prefix/options.txt").read_text().splitlines())


# What each stand-in tool prints, given its arguments.
CUDA = {"nvidia-smi": "echo 'GPU 0: NVIDIA L4'", "nvcc": "true"}
HIP = {
    "rocminfo": "printf '  Name:  gfx1100\\n  Name:  gfx90a\\n  Name:  gfx1100\\n'",
    "hipconfig": '[ "$1" = -R ] && echo "$VULKAN_SDK" || echo /rocm/llvm/bin',
}
VULKAN = {"vulkaninfo": "echo 'deviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU'", "glslc": "true"}
MACHINES = {
    "NVIDIA": (CUDA | VULKAN, {}, [], "GGML_CUDA=ON"),
    "AMD": (HIP | VULKAN, {}, [], "GGML_HIP=ON GPU_TARGETS=gfx1100;gfx90a"),
    "AMD, with a GPU that rocBLAS lacks": (
        HIP | {"rocminfo": HIP["rocminfo"] + "; echo 'Name: gfx1036'"},
        {},
        [],
        "GGML_HIP=ON GPU_TARGETS=gfx1100;gfx90a",
    ),
    "AMD, with only such a GPU": (
        HIP | VULKAN | {"rocminfo": "echo 'Name: gfx110'"},
        {},
        [],
        "GGML_VULKAN=ON",
    ),
    "Vulkan without SPIRV-Headers": (VULKAN, {}, ["-DCMAKE_DISABLE_FIND_PACKAGE_SPIRV-Headers=ON"], ""),
    "Vulkan": (VULKAN, {}, [], "GGML_VULKAN=ON"),
    "toolkits and no GPU": (
        {
            "nvidia-smi": "exit 9",
            "nvcc": "true",
            "rocminfo": "echo 'Name: EPYC'",
            "hipconfig": HIP["hipconfig"],
        }
        | VULKAN
        | {"vulkaninfo": "echo 'deviceType = PHYSICAL_DEVICE_TYPE_CPU'"},
        {},
        [],
        "",
    ),
    "GPUs and no toolkit": ({"rocminfo": HIP["rocminfo"], "vulkaninfo": VULKAN["vulkaninfo"]}, {}, [], ""),
    "another backend asked for": (CUDA, {}, ["-DGGML_VULKAN=ON"], "GGML_VULKAN=ON"),
    "turned off": (CUDA | VULKAN, {}, ["-DGGML_CUDA=OFF"], "GGML_CUDA=OFF"),
    "an unrelated option": (CUDA, {}, ["-DGGML_LTO=ON"], "GGML_CUDA=ON"),
    "portable": (CUDA, {"LLAMAPY_PORTABLE": "1"}, [], ""),
    "a toolkit that fails": (CUDA | VULKAN, {"BROKEN_CUDA": "1"}, [], "GGML_VULKAN=ON"),
}
PROBLEMS = {
    "AMD, with only such a GPU": "does not support gfx110.",
    "Vulkan without SPIRV-Headers": "SPIRV-Headers is not installed.",
    "a toolkit that fails": "(message): unsupported compiler",
}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_plain_build_uses_the_gpu_that_it_finds(upstream, tmp_path, machine):
    tools, env, options, expected = MACHINES[machine]
    sdk = tmp_path / "sdk"
    (sdk / "bin").mkdir(parents=True)
    kernels = [f"lib/rocblas/library/TensileLibrary_lazy_{target}.dat" for target in ("gfx1100", "gfx90a")]
    for name in ("include/vulkan/vulkan.h", "share/cmake/SPIRV-Headers/SPIRV-HeadersConfig.cmake", *kernels):
        (sdk / name).parent.mkdir(parents=True, exist_ok=True)
        (sdk / name).touch()
    for name, command in tools.items():
        (sdk / "bin" / name).write_text(f"#!/bin/sh\n{command}\n")
        (sdk / "bin" / name).chmod(0o755)
    for tool in ("make", "cc", "c++", "as", "ld", "uname"):
        (sdk / "bin" / tool).symlink_to(shutil.which(tool))
    only_the_stand_ins = "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"
    env = env | {"PATH": str(sdk / "bin"), "VULKAN_SDK": str(sdk), "LLAMAPY_SOURCE": str(upstream)}
    configure(ROOT, only_the_stand_ins, *options, **env)
    given = Path("build/engine/prefix/options.txt").read_text()
    assert " ".join(re.findall(r"(?m)^(?:GGML_(?:CUDA|HIP|VULKAN)|GPU_TARGETS)=.*", given)) == expected
    problems = [file.read_text() for file in Path("build").glob("gpu-problems.txt")]
    assert [text.endswith(PROBLEMS[machine] + "\n") for text in problems] == [True] * (machine in PROBLEMS)


@pytest.mark.parametrize(
    ("toolset", "expected"), [("", "cuda=C:/CUDA/v13"), ("v143", "v143,cuda=C:/CUDA/v13")]
)
def test_visual_studio_is_told_where_cuda_is(tmp_path, toolset, expected):
    (tmp_path / "ask.cmake").write_text(
        f'set(CMAKE_GENERATOR "Visual Studio 17 2022")\nset(CMAKE_GENERATOR_TOOLSET "{toolset}")\n'
        f'include("{ROOT}/vendor/gpu.cmake")\ncuda_compiler_options(found)\nmessage("${{found}}")'
    )
    done = run("cmake", "-DCMAKE_CUDA_COMPILER=C:/CUDA/v13/bin/nvcc.exe", "-P", tmp_path / "ask.cmake")
    assert done.stderr.strip().endswith(f";CMAKE_GENERATOR_TOOLSET={expected}")


KERNEL = """
#include <cuda_runtime.h>
__global__ void twice(float * x) { x[threadIdx.x] *= 2; }
extern "C" int runtime_version() { int version = 0; cudaRuntimeGetVersion(&version); return version; }
"""


@pytest.fixture
def with_kernel(upstream, tmp_path):
    """Gives the stand-in a CUDA file, and returns an environment whose PATH has no nvcc."""
    if not Path("/usr/local/cuda/bin/nvcc").exists():
        pytest.skip("this needs the CUDA toolkit in /usr/local/cuda")
    (upstream / "kernel.cu").write_text(KERNEL)
    folders = [each for each in os.get_exec_path() if not Path(each, "nvcc").exists()]
    return {"PATH": os.pathsep.join([str(tmp_path / "bin"), *folders]), "LLAMAPY_SOURCE": str(upstream)}


def test_the_real_cuda_toolkit_need_be_on_no_path(with_kernel):
    configure(ROOT, "-DGGML_CUDA=ON", **with_kernel)
    library = Path("build/engine/prefix/lib/libkernel.so").absolute()
    loader = re.search(r"interpreter: (.*)\]", run("readelf", "-l", "/bin/sh").stdout)[1]
    assert (
        "libcudart" in run(loader, "--inhibit-cache", "--list", library, env={"LD_LIBRARY_PATH": ""}).stdout
    )
    assert ctypes.CDLL(library).runtime_version() >= 11_000


def spoil_cuda_build(upstream, tmp_path):
    """Makes the machine seem to have a GPU, and the kernel fail to compile."""
    (upstream / "kernel.cu").write_text("#error this compiler is too new\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvidia-smi").write_text(f"#!/bin/sh\n{CUDA['nvidia-smi']}\n")
    (tmp_path / "bin/nvidia-smi").chmod(0o755)


def test_a_real_cuda_build_that_fails_is_recorded(with_kernel, upstream, tmp_path):
    spoil_cuda_build(upstream, tmp_path)
    configure(ROOT, **with_kernel)
    (problem,) = Path("build/gpu-problems.txt").read_text().splitlines()
    assert problem.startswith("The build with GGML_CUDA=ON failed: ") and problem.endswith("is too new")


@pytest.mark.before_release
def test_the_advised_installs_on_the_real_cuda_toolkit(with_kernel, clone, upstream, tmp_path, path):
    """One that fails leaves its reason for the warning. The command for Windows serves here too."""
    spoil_cuda_build(upstream, tmp_path)
    python = install(clone, env=with_kernel)
    assert "is too new" in run(python, "-m", "llamapy", "devices").stderr
    (upstream / "kernel.cu").write_text(KERNEL)
    (tmp_path / "bin/nvidia-smi").unlink()
    words = ["--force-reinstall", "--no-deps", "--config-settings", "cmake.define.GGML_CUDA=ON", clone]
    run(python, "-m", "pip", "install", *words, env=with_kernel)
    source = (
        "import ctypes; print(ctypes.CDLL(llamapy.engine().prefix / 'lib/libkernel.so').runtime_version())"
    )
    assert int(script(source, python=python).stdout) >= 11_000


def test_with_no_route_the_build_lists_all_three(clone, tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in ("git", "make", "cc", "c++", "as", "ld", "uname"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    message = configure(clone, status=1, PATH=str(tmp_path / "bin"), LLAMAPY_CACHE=str(tmp_path))
    assert all(route in message for route in ("1. LLAMAPY_ENGINE", "2. its source", "3. micromamba"))


@pytest.mark.parametrize("engine", ["", "conda-forge", "/any/prefix"])
def test_a_gpu_option_is_never_dropped(clone, engine):
    assert "GGML_CUDA can only apply" in configure(clone, "-DGGML_CUDA=ON", status=1, LLAMAPY_ENGINE=engine)


def test_updating_the_engine(clone, upstream):
    header = upstream / "include/llama.h"
    header.write_text(header.read_text().replace("llama_time_us(void)", "llama_time_ns(void)"))
    newest = commit(upstream)
    listed = run(
        clone / "scripts/update-engine", "HEAD", env={"LLAMAPY_REPOSITORY": upstream.as_uri()}
    ).stdout
    assert "\n-def llama_time_us(" in listed
    assert "\n+def llama_time_ns(" in listed
    assert "def llama_time_ns(" in (clone / "llamapy/native.py").read_text()
    assert f'set(PIN_COMMIT "{newest}")' in (clone / "vendor/pin.cmake").read_text()
