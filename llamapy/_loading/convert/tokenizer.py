"""Converts tokenizer.json, when it describes a tokenizer that the engine reproduces."""

from __future__ import annotations

import base64
import re
from typing import Any

import gguf
from gguf import TokenType

from ..._safe.model import LOWERCASE_KEY, STRIP_ACCENTS_KEY
from .checkpoint import Checkpoint

_GPT2_SPLIT = ("ByteLevel", True)
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The engine's name for each way to split text before merging, and whether whole words skip the merges.
_PRE_TOKENIZERS = {
    ((_GPT2_SPLIT,), False): "gpt-2",
    ((("Digits", True), _GPT2_SPLIT), False): "smollm",
    ((("Split", _LLAMA3_PATTERN), ("ByteLevel", False)), True): "llama-bpe",
}
_SPACE = "\u2581"
_NEVER = -1e9  # the score of a token that only fills the vocabulary up
_SENTENCEPIECE = [
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
]


class _Tokenizer:
    def __init__(self, checkpoint: Checkpoint, writer: gguf.GGUFWriter, kind: str) -> None:
        self.checkpoint, self.writer = checkpoint, writer
        self.data = checkpoint.json("tokenizer.json")
        if not self.data:
            checkpoint.refuse("a tokenizer without tokenizer.json")
        self.model = self.data["model"]
        checkpoint.require(self.model, "tokenizer.json", type=(kind,), dropout=(0,))
        self.settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")

        vocab = self.model["vocab"]
        self.ids: dict[str, int] = (
            {token: index for index, (token, _) in enumerate(vocab)} if kind == "Unigram" else dict(vocab)
        )
        self.types = dict.fromkeys(self.ids, TokenType.NORMAL)
        for added in self.data.get("added_tokens") or ():
            token = added["content"]
            flags = dict.fromkeys(("lstrip", "rstrip", "single_word"), (False,))
            if kind != "Unigram" or not added.get(
                "special"
            ):  # there, white space beside it is dropped anyway
                checkpoint.require(added, f"the added token {token!r}", **flags)
            self.ids[token] = added["id"]
            self.types[token] = TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED
        self.size = checkpoint.config["vocab_size"]
        if max(self.ids.values()) >= self.size:
            checkpoint.refuse(f"a tokenizer with more tokens than vocab_size={self.size}")

    def steps(self, stage: str, key: str) -> list[dict[str, Any]]:
        step = self.data.get(stage)
        return [] if step is None else step[key] if step["type"] == "Sequence" else [step]

    def special(self, name: str) -> int | None:
        token = self.settings.get(f"{name}_token")
        return self.ids.get(token["content"] if isinstance(token, dict) else token)

    def write_tokens(self, spellings: dict[str, str] | None = None) -> list[str]:
        by_id = {index: token for token, index in self.ids.items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(self.size)]
        self.writer.add_token_list([(spellings or {}).get(token, token) for token in tokens])
        self.writer.add_token_types([self.types.get(token, TokenType.UNUSED) for token in tokens])
        return tokens

    def write_specials(self, **ids: int | None) -> None:
        for name, token in ids.items():
            if token is not None:
                getattr(self.writer, f"add_{name}_token_id")(token)


def write_bpe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    tokenizer = _Tokenizer(checkpoint, writer, "BPE")
    checkpoint.require(
        tokenizer.model, "tokenizer.json", continuing_subword_prefix=("",), end_of_word_suffix=("",)
    )
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in tokenizer.model["merges"]]
    if tokenizer.model.get("byte_fallback"):
        _write_sentencepiece(tokenizer, merges)
    else:
        _write_byte_level(tokenizer, merges)

    bos, eos = tokenizer.special("bos"), tokenizer.special("eos")
    stated = checkpoint.json("generation_config.json").get(
        "eos_token_id", checkpoint.config.get("eos_token_id")
    )
    ends = [
        end
        for end in dict.fromkeys([eos, *(stated if isinstance(stated, list) else [stated])])
        if end is not None
    ]
    if len(ends) > 3:
        checkpoint.refuse(f"{len(ends)} end-of-sequence tokens")
    tokenizer.write_specials(bos=bos, unk=tokenizer.special("unk"), pad=tokenizer.special("pad"))
    tokenizer.write_specials(**dict(zip(("eos", "eot", "eom"), ends, strict=False)))

    around = _wrapping(tokenizer)
    if around not in ([None], [bos, None], [None, eos], [bos, None, eos]):
        checkpoint.refuse("a post-processor that adds tokens other than BOS and EOS")
    writer.add_add_bos_token(around[0] is not None)
    writer.add_add_eos_token(around[-1] is not None)
    _write_templates(tokenizer)


def _wrapping(tokenizer: _Tokenizer) -> list[int | None]:
    """Return the tokens that are put around a text, which stands as None."""
    for step in tokenizer.steps("post_processor", "processors"):
        if step["type"] == "TemplateProcessing":
            return [
                tokenizer.ids[p["SpecialToken"]["id"]] if "SpecialToken" in p else None
                for p in step["single"]
            ]
        if step["type"] != "ByteLevel":
            tokenizer.checkpoint.refuse(f"the post-processor {step['type']}")
    return [None]


def _write_byte_level(tokenizer: _Tokenizer, merges: list[tuple[str, ...]]) -> None:
    checkpoint, writer = tokenizer.checkpoint, tokenizer.writer
    for step in tokenizer.steps("normalizer", "normalizers"):
        checkpoint.refuse(f"the normalizer {step['type']}")
    splits = []
    for step in tokenizer.steps("pre_tokenizer", "pretokenizers"):
        checkpoint.require(
            step, "the pre-tokenizer", add_prefix_space=(False,), behavior=("Isolated",), invert=(False,)
        )
        detail = step.get("pattern", {}).get("Regex") or step.get(
            "individual_digits", step.get("use_regex", True)
        )
        splits.append((step["type"], detail))
    name = _PRE_TOKENIZERS.get((tuple(splits), bool(tokenizer.model.get("ignore_merges"))))
    if name is None:
        checkpoint.refuse(f"the pre-tokenizer {splits}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(merge) for merge in merges])
    tokenizer.write_tokens()


def _write_sentencepiece(tokenizer: _Tokenizer, merges: list[tuple[str, ...]]) -> None:
    checkpoint, writer = tokenizer.checkpoint, tokenizer.writer
    # The engine adds a space after every special token, as only "legacy" tokenizers do.
    for step in tokenizer.steps("pre_tokenizer", "pretokenizers"):
        checkpoint.refuse(f"the pre-tokenizer {step['type']} on a SentencePiece vocabulary")
    checkpoint.require(tokenizer.settings, "tokenizer_config.json", legacy=(True,))
    normalizers = tokenizer.steps("normalizer", "normalizers")
    if normalizers not in (_SENTENCEPIECE, _SENTENCEPIECE[1:]):
        checkpoint.refuse(f"the normalizer {[step['type'] for step in normalizers]}")

    for token in tokenizer.types:
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            tokenizer.types[token] = TokenType.BYTE
    if tokenizer.model.get("unk_token") in tokenizer.types:
        tokenizer.types[tokenizer.model["unk_token"]] = TokenType.UNKNOWN

    # The engine joins any two neighbours that spell a token, best score first. That equals the list of
    # merges only if the list has every such pair.
    plain, listed = {t for t, kind in tokenizer.types.items() if kind == TokenType.NORMAL}, set(merges)
    for token in plain:
        for pair in ((token[:cut], token[cut:]) for cut in range(1, len(token))):
            if pair not in listed and plain.issuperset(pair):
                checkpoint.refuse(f"merges that omit {pair}, and so are not SentencePiece's")
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(normalizers == _SENTENCEPIECE)
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokenizer.write_tokens()])


def _write_templates(tokenizer: _Tokenizer) -> None:
    folder = tokenizer.checkpoint.folder
    for_media = tokenizer.checkpoint.json("chat_template.json")  # a processor's, which wins
    stated = (tokenizer.settings | for_media).get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {t["name"]: t["template"] for t in stated}
    for file in [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]:
        templates["default" if file.parent == folder else file.stem] = file.read_text("utf-8-sig")
    if templates:
        tokenizer.writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items()])


def is_unigram(checkpoint: Checkpoint) -> bool:
    """Tell by its list of scores, since older files do not name their model."""
    return isinstance(checkpoint.json("tokenizer.json").get("model", {}).get("vocab"), list)


def write_unigram(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    """Write a tokenizer like XLM-RoBERTa's."""
    tokenizer = _Tokenizer(checkpoint, writer, "Unigram")
    checkpoint.require(tokenizer.model, "tokenizer.json", byte_fallback=(False,))
    drops_spaces = False
    for step in tokenizer.steps("normalizer", "normalizers"):
        if step["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))
        elif (
            step["type"] == "Replace"
            and step["pattern"] == {"Regex": " {2,}"}
            and step["content"] in (" ", _SPACE)
        ):
            drops_spaces = True
        elif step["type"] != "Strip":
            checkpoint.refuse(f"the normalizer {step['type']}")
    splits = tokenizer.steps("pre_tokenizer", "pretokenizers")
    kinds = [step["type"] for step in splits]
    if kinds != ["WhitespaceSplit", "Metaspace"] and not (kinds == ["Metaspace"] and drops_spaces):
        checkpoint.refuse(f"the pre-tokenizer {kinds}")
    always = {"replacement": (_SPACE,), "add_prefix_space": (True,), "prepend_scheme": ("always",)}
    checkpoint.require(splits[-1], "the pre-tokenizer", **always)

    around, unknown = _wrapping(tokenizer), tokenizer.model["unk_id"]
    if len(around) != 3 or around[1] is not None:
        checkpoint.refuse("a post-processor that does not put one token at each end of a text")
    tokenizer.types[tokenizer.model["vocab"][unknown][0]] = TokenType.UNKNOWN
    scores = dict(tokenizer.model["vocab"])
    writer.add_tokenizer_model("t5")
    writer.add_token_scores([scores.get(token, _NEVER) for token in tokenizer.write_tokens()])
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    pad = tokenizer.ids.get("<pad>")
    tokenizer.write_specials(bos=around[0], eos=around[2], sep=around[2], unk=unknown, pad=pad)
    for name in ("bos", "eos", "sep"):
        getattr(writer, f"add_add_{name}_token")(True)


def write_wordpiece(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    tokenizer = _Tokenizer(checkpoint, writer, "WordPiece")
    checkpoint.require(tokenizer.model, "tokenizer.json", continuing_subword_prefix=("##",))
    stages = [(tokenizer.data.get(stage) or {}).get("type") for stage in ("normalizer", "pre_tokenizer")]
    if stages != ["BertNormalizer", "BertPreTokenizer"]:
        checkpoint.refuse(f"the normalizer and pre-tokenizer {stages}")
    normalizer = tokenizer.data["normalizer"]
    checkpoint.require(normalizer, "the normalizer", clean_text=(True,), handle_chinese_chars=(True,))
    # Where the two files differ, transformers follows the settings.
    lowers = tokenizer.settings.get("do_lower_case", normalizer.get("lowercase", True))
    strips = tokenizer.settings.get("strip_accents", normalizer.get("strip_accents"))
    if not lowers or strips is False:
        writer.add_bool(LOWERCASE_KEY, lowers)
        writer.add_bool(STRIP_ACCENTS_KEY, bool(strips))

    # WordPiece marks the pieces inside a word, and the engine those that start one.
    writer.add_tokenizer_model("bert")
    plain = (token for token, kind in tokenizer.types.items() if kind == TokenType.NORMAL)
    tokenizer.write_tokens({t: t[2:] if t.startswith("##") and len(t) > 2 else _SPACE + t for t in plain})
    names = {"bos": "cls", "sep": "sep", "unk": "unk", "pad": "pad", "mask": "mask"}
    ids = {ours: tokenizer.special(theirs) for ours, theirs in names.items()}
    defaults = {ours: tokenizer.ids.get(f"[{theirs.upper()}]") for ours, theirs in names.items()}
    tokenizer.write_specials(
        **{name: defaults[name] if token is None else token for name, token in ids.items()}
    )
