import ctypes
import logging
import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import MAPPED, ROOT, WINDOWS, run, script, windows_lacks

import llamapy
from llamapy import native
from llamapy._util.library import dll_folders
from llamapy._util.library import load as load_library


@pytest.fixture(scope="module")
def include():
    return llamapy.engine().prefix / "include"


@pytest.fixture(scope="module")
def mirror(include):
    import generate_mirror

    return generate_mirror.generate([include])[0]


def test_installed_mirror_is_this_engines(mirror):
    assert Path(native.__file__).read_text("utf-8") == mirror


def test_committed_mirror_is_not_stale(mirror):
    pin = re.search(r'PIN_COMMIT "(\w+)"', (ROOT / "vendor/pin.cmake").read_text())[1]
    if pin[:7] not in llamapy.engine().version:
        pytest.skip("this engine is not the pinned one")
    assert (ROOT / "llamapy/native.py").read_text("utf-8") == mirror


def test_mirror_has_every_function_of_the_header(include):
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", (include / "llama.h").read_text("utf-8"))
    names = re.findall(r"LLAMA_API[^;#]*?\b(llama_\w+)\s*\(", code)
    assert len(names) > 200
    assert [name for name in names if not callable(getattr(native, name, None))] == []


@pytest.mark.parametrize("struct", ["llama_model_params", "llama_context_params"])
@windows_lacks("cc")
def test_default_params_are_what_c_sees(struct, include, tmp_path):
    function = struct.replace("_params", "_default_params")
    fields = dict(getattr(native, struct)._fields_)
    numeric = {name for name, kind in fields.items() if getattr(kind, "_type_", None) in tuple("?ifIlLqQ")}
    casts = {name: "(double)" if name in numeric else "(double)(size_t)" for name in fields}
    prints = "".join(f'printf("%a\\n", {cast} p.{name});' for name, cast in casts.items())
    (tmp_path / "p.c").write_text(
        f'#include <stdio.h>\n#include "llama.h"\n'
        f"int main(void) {{ struct {struct} p = {function}(); {prints} }}"
    )
    library = load_library().path
    run(
        "cc",
        "p.c",
        f"-I{include}",
        library,
        f"-Wl,-rpath,{library.parent}",
        "-Wl,--allow-shlib-undefined",
        cwd=tmp_path,
    )
    seen = dict(zip(fields, map(float.fromhex, run(tmp_path / "a.out").stdout.split()), strict=True))

    params = getattr(native, function)()
    values = {name: getattr(params, name) for name in fields}
    assert seen == {
        n: v if n in numeric else ctypes.cast(v, ctypes.c_void_p).value or 0 for n, v in values.items()
    }
    assert any(seen.values())


def test_tensor_split_is_a_null_pointer():
    split = native.llama_model_default_params().tensor_split
    assert isinstance(split, ctypes.POINTER(ctypes.c_float))
    assert not split


def test_opaque_pointers_are_distinct():
    with pytest.raises(ctypes.ArgumentError):
        native.llama_n_ctx(ctypes.POINTER(native.llama_model)())


def test_a_mirror_with_another_layout_is_refused():
    done = script("""
        import ctypes
        from llamapy import native
        fields = [field for field in native.llama_model_params._fields_ if field[0] != "tensor_split"]
        native.llama_model_params = type("llama_model_params", (ctypes.Structure,), {"_fields_": fields})
        try:
            llamapy.devices()
        except llamapy.LoadError as error:
            print(error)
    """)
    assert "does not match the engine: llama_model_params" in done.stdout


def test_another_build_of_the_engine_is_refused(tmp_path):
    library = load_library().path
    other = Path(shutil.copy(library, tmp_path))
    other.write_bytes(other.read_bytes() + b"\0")
    source = """
        import ctypes, os
        if sys.platform == "win32":
            os.add_dll_directory(os.environ["LD_LIBRARY_PATH"])
        ctypes.CDLL(path)
        try:
            llamapy.devices()
        except llamapy.LoadError as error:
            print(error)
    """
    done = script(source, other, env={"LD_LIBRARY_PATH": str(library.parent)})
    assert "is not the llama.cpp that llamapy was built against" in done.stdout


@pytest.fixture
def other_ggml(tmp_path):
    """Copies of the engine's ggml libraries, in a folder of their own."""
    for library in load_library().path.parent.glob("ggml*.dll" if WINDOWS else "libggml*.so*"):
        shutil.copy(library, tmp_path)
    return tmp_path


def test_another_ggml_on_the_library_path_is_not_loaded(other_ggml):
    source = "import psutil; llamapy.devices(); print(*(m.path for m in psutil.Process().memory_maps()))"
    search = f"{other_ggml}{os.pathsep}{os.environ['PATH']}"
    maps = script(source, env={"LD_LIBRARY_PATH": str(other_ggml), "PATH": search}).stdout
    assert "ggml-cpu" in maps
    assert other_ggml.name not in maps


def test_a_ggml_that_another_package_has_loaded_is_refused(other_ggml):
    source = """
        import ctypes, os
        if sys.platform == "win32":
            os.add_dll_directory(os.environ["LD_LIBRARY_PATH"])
        ctypes.CDLL(path)
        try:
            llamapy.devices()
        except llamapy.LoadError as error:
            print(error)
    """
    other = other_ggml / ("ggml-base.dll" if WINDOWS else "libggml-base.so")
    done = script(source, other, env={"LD_LIBRARY_PATH": str(load_library().path.parent)})
    assert f"{other} was loaded in place of the one in" in done.stdout


def test_the_gpu_toolkits_dll_folders(tmp_path):
    names = ["engine/bin", "built/bin", "cuda/bin", "cuda/bin/x64", "hip/bin"]
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    environment = {"CUDA_PATH": str(tmp_path / "cuda"), "HIP_PATH": str(tmp_path / "hip")}
    toolkits = [str(tmp_path / "built/bin"), "", str(tmp_path / "removed")]
    assert dll_folders(tmp_path / "engine", toolkits, environment) == [tmp_path / n for n in names]


def test_import_loads_nothing_and_prints_nothing():
    done = script(f"""
        import llamapy.native
        {MAPPED}
        assert not mapped("libllama")
        assert set(sys.modules).isdisjoint(["gguf", "huggingface_hub", "llguidance", "pydantic", "asyncio"])
    """)
    assert done.stdout == ""


def test_a_cpp_exception_is_an_error(model):
    vocab = native.llama_model_get_vocab(model._handle.pointer)
    with pytest.raises(llamapy.Error, match=r"llama\.cpp: .*range"):
        native.llama_vocab_get_text(vocab, 10**6)
    assert native.llama_vocab_get_text(vocab, 2) == b"<|im_end|>"


def test_engine_lines_reach_logging(path, caplog):
    with caplog.at_level(logging.INFO, "llamapy.engine"):
        llamapy.Model(path).close()
    assert any("general.architecture" in record.message for record in caplog.records)


def test_silent_by_default_and_descriptors_are_left_alone(path):
    source = """
        import os
        before = [os.fstat(n) for n in (1, 2)]
        check = lambda _: os.write(1, b".") and all(map(os.path.samestat, before, map(os.fstat, (1, 2))))
        llamapy.Model(path, progress=check).context().generate("a", max_tokens=2)
    """
    assert set(script(source, path).stdout) == {"."}
