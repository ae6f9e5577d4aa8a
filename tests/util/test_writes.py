"""A write that fails at any point raises, names the output, and keeps the old file."""

import os
import signal
import stat

import checkpoints
import pytest
from helpers import NO_LINKS, script, windows_lacks

import llamapy

# `path` is a model, and `source` a checkpoint.
WRITERS = {
    "convert": "llamapy.convert(source, target, 'f32', progress=progress)",
    "convert and quantize": "llamapy.convert(source, target, 'q8_0', progress=progress)",
    "quantize": "llamapy.quantize(path, target, 'q8_0', progress=progress)",
    "save": "sequence.save(target)",
}
SET_UP = """
import errno, os, pathlib, signal, pytest
if sys.platform != "win32":
    import resource
source, target = sys.argv[2], pathlib.Path(sys.argv[3])
sequence = llamapy.Model(path).context().sequence().feed("a" * 40)
def limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
def write(progress=None):
    {}
"""


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "file"


@pytest.fixture
def run_writer(path, tmp_path, target):
    checkpoints.write(tmp_path / "source")

    def run(writer, source, **options):
        script(SET_UP.format(WRITERS[writer]) + source, path, tmp_path / "source", target, **options)

    return run


@pytest.mark.parametrize("writer", WRITERS)
@windows_lacks("RLIMIT_FSIZE")
def test_a_disk_that_fills_at_any_point(run_writer, writer):
    source = """
write()
good = target.read_bytes()
for size in [*range(0, len(good), len(good) // 40), len(good) - 1000, len(good) - 1]:
    limit(size)
    with pytest.raises(OSError) as caught:
        write()
    limit(resource.RLIM_INFINITY)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(target)), size
    assert (target.read_bytes(), os.listdir(target.parent)) == (good, ["file"]), size
"""
    run_writer(writer, source)


@windows_lacks("RLIMIT_FSIZE")
def test_a_disk_that_is_full_for_a_moment(run_writer):
    source = """
steps = []
write(steps.append)
good, failures = target.read_bytes(), 0
for full_at in steps:
    try:
        write(lambda fraction: limit(1 if fraction == full_at else resource.RLIM_INFINITY))
    except OSError:
        failures += 1
    limit(resource.RLIM_INFINITY)
    assert target.read_bytes() == good, full_at
assert failures
"""
    run_writer("convert", source)


@pytest.mark.parametrize(
    "number", [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
)
@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_a_signal_to_the_command_line_leaves_no_scratch_file(run_writer, target, command, number):
    target.write_text("old")
    words = {"convert": "source, str(target)", "quantize": "path, str(target), 'q8_0'"}[command]
    source = f"""
from llamapy._cli import main
signal.signal({number:d}, signal.SIG_DFL)  # nohup would have it ignored
os.fsync = lambda _: signal.raise_signal({number:d})
main([{command!r}, {words}])
"""
    run_writer("save", source, status=128 + number)
    assert (list(target.parent.iterdir()), target.read_text()) == ([target], "old")


def test_the_library_sets_no_signal_handler(context, target, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a handler was set"))
    context.sequence().save(target)
    monkeypatch.undo()
    assert target.exists()


def test_what_a_killed_process_left_is_swept(context, target):
    abandoned, in_use = (target.with_name(f".llamapy-{digit * 16}.tmp") for digit in "01")
    abandoned.touch()
    in_use.touch()
    os.utime(abandoned, (0, 0))
    context.sequence().save(target)
    assert set(target.parent.iterdir()) == {in_use, target}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@NO_LINKS
def test_the_mode_and_a_link_are_kept(context, path, target, tmp_path, mode):
    link = tmp_path / "link"
    link.symlink_to(target)
    for write in (context.sequence().feed("a").save, lambda to: llamapy.quantize(path, to, "q8_0")):
        target.unlink(missing_ok=True)
        target.touch()
        target.chmod(mode)
        write(link)
        assert link.is_symlink()
        assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_size > 0) == (mode, True)


@windows_lacks("FIFOs")
def test_only_a_regular_file_is_replaced(context, target):
    os.mkfifo(target)
    with pytest.raises(OSError, match="Not a regular file"):
        context.sequence().save(target)
    assert target.is_fifo()
