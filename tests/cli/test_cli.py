import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import checkpoints
import numpy as np
import pytest
from helpers import GREEDY, OWN_CONSOLE, cli, press_ctrl_c, shown, sound, user

import llamapy
from llamapy import _cli
from llamapy._cli import flags
from llamapy._util.wording import worded

pytestmark = pytest.mark.one_engine

SHORT = ("--temp", "0", "--ignore-eos", "-n", "12")
SCHEMA = {"type": "object", "properties": {"größe": {"enum": ["klein", "groß"]}}, "required": ["größe"]}
AS_SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
    "joined": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
    "blank lines": lambda text: f"\n  \n{text}\n\n \n",
}


def output(*arguments, input=b"", **options):
    """As bytes, since a text pipe would change a random model's line endings."""
    return cli(*arguments, input=input, encoding=None, **options).stdout.decode()


@pytest.fixture(params=AS_SAVED)
def typed(request, tmp_path):
    def save(text):
        (tmp_path / "typed").write_bytes(AS_SAVED[request.param](text).encode())
        return tmp_path / "typed"

    return save


def test_run_replies_or_continues(path, context):
    text = "--%s $(id) {{ 1 }} é"
    expected = context.generate(
        [{"role": "system", "content": "Be brief."}, *user(text)], max_tokens=12, **GREEDY
    )
    assert output("run", path, *SHORT, "-sys", "Be brief.", "--", text) == expected.text + "\n"
    assert (
        output("run", path, "--raw", "abc", *SHORT)
        == context.generate("abc", max_tokens=12, **GREEDY).text + "\n"
    )


def test_a_chat_remembers_its_turns(path, context):
    options = {"temperature": 0, "regex": "[a-z]{20}"}
    first = context.generate(user("one"), **options)
    second = context.generate([*user("one"), first.message, *user("two")], **options)
    assert second.text != context.generate(user("two"), **options).text
    replies = output("run", path, "--temp", "0", "--regex", "[a-z]{20}", input=b"one\r\n\r\ntwo")
    assert replies == f"{first}\n{second}\n"


def test_a_piped_chat_takes_commands_and_other_slashes_as_text(path, model):
    lines = "a\n/clear\n/system Be.\n/shrug b\n/bye\nc"
    said = cli("run", path, "-n", "0", "--speed", input=lines).stderr
    lengths = [
        len(model.chat_tokens(chat))
        for chat in (user("a"), [{"role": "system", "content": "Be."}, *user("/shrug b")])
    ]
    assert [int(line.split()[1]) for line in said.splitlines()] == lengths


def test_a_prompt_file(path, context, typed):
    expected = context.generate(user("  Zoë\n\nasks"), max_tokens=12, **GREEDY).text
    assert output("run", path, "-f", typed("  Zoë\n\nasks"), *SHORT) == expected + "\n"


def test_piped_text_comes_before_the_prompt(path, context, typed):
    expected = context.generate(user("Some\nnotes.\n\nSummarize"), max_tokens=12, **GREEDY).text + "\n"
    file = typed("Some\nnotes.")
    assert output("run", path, "Summarize", *SHORT, input=file.read_bytes()) == expected
    with file.open() as redirected:
        assert output("run", path, "Summarize", *SHORT, input=None, stdin=redirected) == expected


def test_media_and_projector_flags(seeing_files, tmp_path):
    path, projector = seeing_files("qwen2a")
    (tmp_path / "a.wav").write_bytes(sound())
    chat = shown({"type": "audio", "audio": sound()}, {"type": "audio", "audio": sound()}, "a")
    count = len(llamapy.Model(path, mmproj=projector).chat_tokens(chat))
    words = ["a", "-n", "0", "--speed", "-c", "4096", *["--audio", tmp_path / "a.wav"] * 2]
    assert f"prompt: {count} tokens" in cli("run", path, "--mmproj", projector, *words).stderr
    assert "has no projector" in cli("run", path.parent, "--no-mmproj", *words, status=1).stderr


def test_a_schema_file(path, typed):
    reply = output("run", path, "a", "--schema", typed(json.dumps(SCHEMA, indent=1, ensure_ascii=False)))
    assert json.loads(reply)["größe"] in ("klein", "groß")


def test_a_grammar_file(path, typed):
    assert output("run", path, "a", "--grammar-file", typed('root ::= word "!"\nword ::= "é"')) == "é!\n"


def test_embed_reads_a_text_per_line(tiny_file, typed):
    path, texts = tiny_file("bert"), ["one two", "thr\u2028ee", "one two"]
    lines = output("embed", path, typed("\n\n".join(texts))).split("\n")[:-1]
    assert [json.loads(line)["text"] for line in lines] == texts
    vectors = np.array([json.loads(line)["embedding"] for line in lines], np.float32)
    np.testing.assert_array_equal(vectors, llamapy.Model(path).embedder().embed(texts))


def test_embed_names_the_line_that_is_too_long(tiny_file):
    command, text = ("embed", tiny_file("bert"), "-c", "8"), "a\n\n" + "b " * 9
    assert "line 3 has 11 tokens" in cli(*command, input=text, status=1).stderr
    assert len(cli(*command, "--truncate", input=text).stdout.splitlines()) == 2


def test_lora(path, adapter_paths):
    def reply(*flags):
        return output("run", path, "a", *SHORT, *flags)

    assert reply("--lora-scaled", f"{adapter_paths[0]}:0") == reply() != reply("--lora", adapter_paths[0])


def test_info_and_devices(path):
    engine = llamapy.engine()
    assert engine.version in (shown := cli("info").stdout)
    assert ("slow fallback" in shown) == (engine.route == "conda-forge")
    shown = cli("info", path, "--metadata").stdout
    assert str(llamapy.Model(path).placement) in shown
    assert "llama.block_count" in shown
    assert cli("devices").stdout.splitlines()[-1].split()[:2] == ["CPU", "cpu"]


def test_convert_then_quantize(tmp_path):
    checkpoints.write(tmp_path / "source")
    assert cli("convert", tmp_path / "source", tmp_path / "f.gguf").stdout == f"{tmp_path / 'f.gguf'}\n"
    cli("quantize", tmp_path / "f.gguf", tmp_path / "q.gguf", "Q8_0")
    assert "Q8_0" in llamapy.Model(tmp_path / "q.gguf").description


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        ("run absent.gguf a", 1, "No such file"),
        ("run LATIN a", 1, "not a GGUF file"),
        ("run MODEL -f LATIN", 1, "not UTF-8"),
        ("embed MODEL WIDE", 1, "NUL characters"),
        ("run MODEL a --image absent.png", 1, "No such file"),
        ("run MODEL a --image LATIN", 1, "has no projector"),
        ("rm no/such", 1, "no stored model is named no/such"),
        ("run MODEL a --temp -1", 1, "--temp must be from 0"),
        ("run MODEL a --temp warm", 2, "--temp"),
        ("run MODEL a -dev CUDA7", 1, "no device 'CUDA7'"),
        ("run MODEL a -c 8", 1, "the context holds 8"),
        ("run MODEL a --schema {", 1, "not valid JSON"),
        ("run MODEL a --regex a{99} -n 1", 1, "cut short"),
        ("run MODEL a --lora MODEL", 1, "cannot load the adapter"),
        ("info MODEL -q q8_0", 1, "is one file"),
        ("devices --rpc nonsense", 1, "host:port"),
        ("quantize MODEL MODEL q8_0", 1, "is the input"),
        ("fly", 2, "invalid choice"),
    ],
)
def test_an_error_is_one_line(path, tmp_path, words, status, reason):
    (tmp_path / "latin").write_bytes("größe".encode("latin-1"))
    (tmp_path / "wide").write_bytes("a\nb\n".encode("utf-16-le"))
    files = {"MODEL": path, "LATIN": tmp_path / "latin", "WIDE": tmp_path / "wide"}
    (line,) = cli(*(files.get(word, word) for word in words.split()), status=status).stderr.splitlines()
    assert line.startswith("llamapy")
    assert reason in line


@pytest.mark.parametrize("command", ["", *_cli._COMMANDS])
def test_help(command):
    assert cli(*command.split(), "--help").stdout.startswith(f"usage: llamapy {command}")


@pytest.mark.parametrize("status", [130, 141], ids=["ctrl-c", "closed pipe"])
def test_an_interrupted_reply_ends_quietly(path, status):
    command = [
        sys.executable,
        "-m",
        "llamapy",
        "run",
        path,
        "a",
        "--ignore-eos",
        "--context-shift",
        "-n",
        "999999999",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **OWN_CONSOLE) as process:
        process.stdout.read(1)
        if status == 130:
            press_ctrl_c(process)
            process.stdout.read()
        process.stdout.close()
        try:
            assert (process.wait(timeout=60), process.stderr.read()) == (status, b"")
        finally:
            process.kill()


def test_a_reply_that_fills_the_context_says_that_it_was_cut(path):
    for prompt in (["Summarize"], []):
        done = cli("run", path, *prompt, "-c", "128", "--ignore-eos", input=b"notes", encoding=None, status=1)
        assert done.stdout.strip() and b"the reply was cut short after" in done.stderr


def test_the_first_override_comes_first():
    flags = ["-ot", "blk.0=A", "-ot", "blk=CPU,blk.0=B"]
    assert list(_cli._parse(["info", *flags])[1].tensor_overrides.items()) == [("blk.0", "A"), ("blk", "CPU")]


def test_a_path_that_starts_with_an_unknown_user_is_a_missing_file(path):
    said = cli("run", path, input="/image ~Pictures/cat.png\n", status=1).stderr
    assert said == f"llamapy: No such file or directory: {Path('~Pictures/cat.png')}\n"


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("`n_ctx` must be from 1 to 9, not {}", 0, "--ctx-size must be from 1 to 9, not 0"),
        ("`{}` must be a number", "temperature", "--temp must be a number"),
        ('without `rope_scaling_type="{}"`', "yarn", "without --rope-scaling yarn"),
        (
            "`truncate=True` cuts it; pass `mmproj_offload={}`",
            False,
            "--truncate cuts it; pass --no-mmproj-offload",
        ),
        ("cannot load {}", "n_ctx=3 `top_k` {seed}.gguf", "cannot load n_ctx=3 `top_k` {seed}.gguf"),
        ("item 3: {}", ValueError(worded("`top_k` is wrong")), "item 3: --top-k is wrong"),
    ],
)
def test_errors_name_flags_and_leave_users_text(template, value, expected):
    error = pickle.loads(pickle.dumps(ValueError(worded(template, value))))
    assert flags.in_own_words(error) == expected and "--" not in str(error)


def test_a_file_named_like_an_option_keeps_its_name(tmp_path):
    (path := tmp_path / "a top_k model.gguf").touch()
    assert "a top_k model.gguf: it is empty" in cli("run", path, "hi", status=1).stderr


def test_help_and_errors_speak_of_flags(path):
    shown = " ".join(cli("run", "--help").stdout.split())
    assert "--no-mmap Read the file into memory" in shown
    assert not re.search(r"\b(n_ctx|top_k|main_gpu|from_pretrained|False|Do not)\b", shown)
    assert cli("run", path, "a", "-np", "0", status=1).stderr.startswith("llamapy: --parallel must be from 1")


def test_no_progress_bar_goes_to_a_log(path, tmp_path, capfd):
    llamapy.quantize(path, tmp_path / "out.gguf", "q8_0", progress=True)
    list(llamapy.Model(path).context().generate_many(["a"], max_tokens=1, progress=True))
    assert capfd.readouterr().err == ""
