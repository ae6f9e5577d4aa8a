"""The `llamapy` command, on the public API alone."""

from __future__ import annotations

import argparse
import errno
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import llamapy

from .._util.console import write_in_utf8
from . import commands, estimate, flags, info, inputs, run, server, store

_COMMANDS = {
    "run": ("stream a reply to a prompt, or chat", run.declare, run.run),
    "server": ("serve models to OpenAI's and Anthropic's clients", server.declare, server.serve),
    "pull": ("download and convert models ahead of time", store.declare_pull, store.pull),
    "estimate": ("say what would fit, before any download", estimate.declare, estimate.estimate),
    "list": ("list the models on disk", store.declare_list, store.list_models),
    "rm": ("delete models from disk", store.declare_remove, store.remove),
    "embed": ("embed one text per line, as JSON lines", commands.declare_embed, commands.embed),
    "info": ("describe the engine, a model and its placement, or an adapter", info.declare, info.info),
    "devices": ("list the devices", inputs.add_workers, commands.devices),
    "worker": ("serve this machine's devices to another", commands.declare_worker, commands.worker),
    "quantize": ("quantize a GGUF file", commands.declare_quantize, commands.quantize),
    "convert": ("convert safetensors to GGUF", commands.declare_convert, commands.convert),
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports the signals


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    listing = "\n".join(f"  {name:10}{summary}" for name, (summary, _, _) in _COMMANDS.items())
    top = _Parser(
        "llamapy", epilog=f"commands:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    top.add_argument("--version", action="version", version=f"llamapy {llamapy.__version__}")
    top.add_argument("command", metavar="COMMAND", choices=_COMMANDS)
    name = top.parse_args(words[:1] or ["--help"]).command

    # Not a subparser, which cannot take flags between MODEL and PROMPT.
    summary, declare, _ = _COMMANDS[name]
    parser = _Parser(f"llamapy {name}", description=summary, allow_abbrev=False)
    parser.add_argument("-v", "--verbose", action="store_true", help="show llama.cpp's log")
    declare(parser)
    return name, parser.parse_intermixed_args(words[1:], argparse.Namespace(words=list(words[1:])))


def _say(message: object) -> None:
    print("llamapy:", *str(message).split(), file=sys.stderr)


def _unwind_on_signals() -> None:
    """Turn SIGTERM, SIGHUP and Ctrl-Break into `SystemExit`.

    By default these signals end the process at once, which would leave half-written files behind.
    """
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup has one ignored
            signal.signal(number, lambda number, _frame: sys.exit(128 + number))


def _is_closed_pipe(error: OSError) -> bool:
    is_windows_way = sys.platform == "win32" and (error.errno, error.filename) == (errno.EINVAL, None)
    return is_windows_way or isinstance(error, BrokenPipeError)


def main(words: Sequence[str] | None = None) -> int:
    name, arguments = _parse(sys.argv[1:] if words is None else words)
    write_in_utf8()
    if arguments.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("llamapy").setLevel(logging.DEBUG)
    warnings.showwarning = lambda message, *_where, **_file: _say(flags.in_own_words(message))
    if name != "server":  # which drains its requests instead
        _unwind_on_signals()
    try:
        _COMMANDS[name][2](arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if _is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            return _BROKEN_PIPE
        _say(f"{error.strerror}: {error.filename}" if error.filename else error)
        return 1
    except (llamapy.Error, ValueError, TypeError, ModuleNotFoundError) as error:
        _say(flags.in_own_words(error))
        return 1
    return 0
