"""The chat, at a pseudo-terminal. `--speed` shows how long each prompt was."""

import re
import sys

import pexpect
import pytest
from helpers import noise, shown, user, windows_lacks
from PIL import Image
from templates import EVERY, saying

import llamapy

pytestmark = [pytest.mark.one_engine, windows_lacks("pty module")]

READY = "\x1b[?2004h"  # a line editor asks for pastes to be marked
OK = {"role": "assistant", "content": "ok"}


class Terminal:
    def __init__(self, *arguments):
        words = ["-m", "llamapy", "run", *map(str, arguments), "--speed"]
        self.child = pexpect.spawn(sys.executable, words, encoding="utf-8", timeout=60)
        self.child.expect_exact(READY)

    def type(self, keys):
        """Returns all that is shown until the next prompt."""
        self.child.send(keys)
        self.child.expect_exact(READY)
        return self.child.before

    def prompt_length(self, keys):
        (count,) = re.findall(r"prompt: (\d+) tokens", self.type(keys))
        return int(count)

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == 0


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_editing_pasting_and_commands(seeing_files, tmp_path):
    path, projector = seeing_files("gemma3")
    model, terminal = llamapy.Model(path, mmproj=projector), Terminal(path.parent, "--regex", "ok")

    def length(*messages):
        return len(model.chat_tokens(messages))

    (pasted,) = user("one\n\ntwo")
    assert terminal.prompt_length("\x1b[200~one\r\n\r\ntwo\x1b[201~\r") == length(pasted)
    assert terminal.prompt_length("\x1b[A\x7f\r") == length(
        pasted, OK, *user("one\n\ntw")
    )  # up, and backspace
    terminal.type("/clear\r")
    assert terminal.prompt_length("one\r\rtwo\r") == length(pasted)  # a paste that is not marked
    for keys in ("dropped\x03", "/system Be brief.\r", "/clear\r"):
        assert "prompt:" not in terminal.type(keys)
    system = {"role": "system", "content": "Be brief."}
    assert terminal.prompt_length("/usr/bin?\r") == length(system, *user("/usr/bin?"))

    Image.fromarray(noise()).save(tmp_path / "my photo.png")
    terminal.type("/clear\r")
    assert "No such file" in terminal.type("/image absent.png\r")
    assert "is not a PNG" in terminal.type(f"/image {__file__}\r")
    assert "/help lists them" in terminal.type("/imagine\r")
    assert "/clear starts afresh" in terminal.type(f"\x1b[200~{'a' * 600}\x1b[201~\r")
    terminal.type(f"/image '{tmp_path}/my photo.png'\r")
    assert terminal.prompt_length("//bye\r") == length(system, *shown(noise(), "/bye"))
    terminal.leave("/bye\r")


def test_ctrl_c_stops_the_reply_and_not_the_chat(path):
    terminal = Terminal(path, "--regex", "[YZ]{99999}", "--context-shift", "-n", "99999")
    for _ in range(2):
        terminal.child.send("a\r")
        terminal.child.expect("[YZ]{9}")
        assert "tokens/s" in terminal.type("\x03")
        terminal.type("/clear\r")
    terminal.leave("\x04")


def test_reasoning_is_dimmed_and_can_be_turned_off(tmp_path):
    model = saying(tmp_path / "m.gguf", EVERY["qwen3"], (user("a"), "<think>\nQ\n</think>\n\n\x1b]0;Yes"))
    terminal = Terminal(model.path, "--temp", "0")
    shown = terminal.type("a\r")
    assert "\x1b[2mQ\x1b[0m\r\n\r\n]0;Yes" in shown  # and the model's own escape is not passed on
    terminal.leave("\x04")
    terminal = Terminal(model.path, "--temp", "0", "--no-think")
    assert terminal.prompt_length("a\r") == len(
        model.chat_tokens(user("a"), template_vars={"enable_thinking": False})
    )
    terminal.leave("\x04")
