"""A GPU that the engine cannot use, on made-up machines."""

import pytest
from helpers import gpus, script

from llamapy._safe import unused_gpu


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the files that a driver would."""
    monkeypatch.setattr(unused_gpu, "_ROOT", tmp_path)

    def plug_in(*vendors):
        for number, vendor in enumerate(vendors, 128):
            files = {
                f"dev/dri/renderD{number}": "",
                f"sys/class/drm/renderD{number}/device/vendor": f"{vendor}\n",
            }
            for name, text in ({"dev/nvidia0": ""} if vendor == "container" else files).items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)

    return plug_in


@pytest.mark.parametrize(
    ("vendors", "backends", "words"),
    [
        (["container"], ["CPU"], "CMAKE_ARGS=-DGGML_CUDA=ON pip install"),
        (["0x8086", "0x10de"], ["CPU", "ROCm"], "CMAKE_ARGS=-DGGML_CUDA=ON pip install"),
        (["0x1002"], ["CPU"], "CMAKE_ARGS=-DGGML_VULKAN=ON pip install"),
        (["0x10de"], ["CUDA", "CPU"], "CUDA backend cannot use it"),
    ],
)
def test_the_advice_fits_the_gpu(machine, vendors, backends, words):
    machine(*vendors)
    assert words in unused_gpu.advice(backends)


def test_the_command_on_windows_sets_no_variable(monkeypatch):
    """cmd and PowerShell each have their own way to do that."""
    monkeypatch.setattr(unused_gpu.sys, "platform", "win32")
    command = "pip install --force-reinstall --no-deps --config-settings cmake.define.GGML_CUDA=ON ."
    assert unused_gpu.install_command("GGML_CUDA") == command


def test_a_build_that_failed_gives_its_reason(machine):
    machine("0x10de")
    said = unused_gpu.advice(["CPU"], ["The build with GGML_CUDA=ON failed: unsupported GNU version"])
    assert "failed: unsupported GNU version." in said and "Install the CUDA toolkit" not in said


def test_a_virtual_display_or_a_hidden_gpu_needs_no_advice(machine, monkeypatch):
    machine("0x1af4")
    assert unused_gpu.advice(["CPU"]) is None
    machine("0x10de")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpu.advice(["CPU"]) is None


def test_the_first_load_and_the_devices_command_say_so(machine, path, tmp_path):
    if gpus():
        pytest.skip("this engine has a GPU")
    machine("container")
    source = """
        import contextlib, io, pathlib, warnings, llamapy._cli
        llamapy._safe.unused_gpu._ROOT = pathlib.Path(sys.argv[2])
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for options in ({"n_gpu_layers": 0}, {"vocab_only": True}, {}, {}):
                llamapy.Model(path, **options)
                print(len(said))
        with contextlib.redirect_stderr(sys.stdout):
            llamapy._cli.main(["devices"])
    """
    said = script(source, path, tmp_path).stdout
    assert said.startswith("0\n0\n1\n1\n") and "llamapy: this machine has an NVIDIA GPU" in said
