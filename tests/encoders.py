"""Tiny BERT and XLM-RoBERTa checkpoints with real tokenizers, and the same models in numpy."""

import json
import math
import shutil

import huggingface_hub
import numpy as np
from safetensors.numpy import save_file

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
XLM_R, CASED = "FacebookAI/xlm-roberta-base", "google-bert/bert-base-multilingual-cased"
WIDTH, HEADS = 32, 2

TEXTS = [
    "The Quick brown fox doesn't jump, for $3.50 (or 12,345)!",
    "Größere Straßenbahnen fahren über die Brücke.",
    "Où est l'œuf ? Ça coûte 5 €, naïve Zoë.",
    "¿Dónde está el niño? İstanbul'da ışık yok.",
    "Съешь ещё этих мягких французских булок.",
    "我喜欢喝茶，也喜欢咖啡。",
    "東京でラーメンを食べた。ｶﾀｶﾅ と Ｆｕｌｌ　ｗｉｄｔｈ",
    "안녕하세요, 오늘 날씨가 좋네요.",
    "हिन्दी में लिखा गया वाक्य।",
    "مَرْحَبًا بالعالم، می\u200cخواهم",
    "Tôi muốn ăn phở. สวัสดีครับ Ελληνικά",
    "🦙 llama👍🏽 👨\u200d👩\u200d👧 ❤️ 🇳🇴 🫨!",
    "  leading\tand   trailing \u00a0\u2003spaces \r\n\n",
    "zero\u200bwidth soft\u00adhyphen line\u2028break next\x85line \ufeffmark",
    "cafe\u0301 ﬁne ½ x² ™ …",
    "a" * 120 + " [PAD250003] ▁x",
    " ",
    "",
]


def weights(n_vocab):
    shapes = {"embeddings.word_embeddings": (n_vocab, WIDTH), "embeddings.position_embeddings": (66, WIDTH)}
    shapes |= {"embeddings.token_type_embeddings": (2, WIDTH), "embeddings.LayerNorm": (WIDTH,)}
    layer = [f"attention.self.{name}" for name in ("query", "key", "value")]
    layer += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes |= {f"encoder.layer.0.{name}": (WIDTH, WIDTH) for name in layer}
    shapes |= {f"encoder.layer.0.{name}output.LayerNorm": (WIDTH,) for name in ("attention.", "")}
    shapes |= {"pooler.dense": (WIDTH, WIDTH), "classifier.dense": (WIDTH, WIDTH)}
    shapes |= {"classifier.out_proj": (1, WIDTH)}
    random, found = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        found[f"{name}.weight"] = random.standard_normal(shape, np.float32) / 4 + (len(shape) == 1)
        if not name.endswith("_embeddings"):
            found[f"{name}.bias"] = random.standard_normal(shape[:1], np.float32) / 4
    return found


def write(folder, tokenizer, architecture):
    """Returns the weights."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(tokenizer, name), folder / name)
    config = json.loads((folder / "config.json").read_text("utf-8"))
    config |= {"architectures": [architecture], "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": HEADS, "max_position_embeddings": 66}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-5}))
    found = weights(config["vocab_size"])
    saved = {key: each for key, each in found.items() if "Classif" in architecture or "classif" not in key}
    if "MaskedLM" in architecture:
        prefix = "bert." if architecture.startswith("Bert") else "roberta."
        old = {
            key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for key in saved
        }
        saved = {prefix + old[key]: each for key, each in saved.items()}
        saved["cls.predictions.bias" if prefix == "bert." else "lm_head.bias"] = np.zeros(3, np.float32)
    save_file(saved, folder / "model.safetensors")
    return found


def dense(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def states(w, tokens, first_position):
    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    words, places, types = (
        w[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + places[first_position:][: len(tokens)] + types[0])
    layer = "encoder.layer.0."
    q, k, v = (
        dense(w, f"{layer}attention.self.{name}", x).reshape(len(x), HEADS, -1)
        for name in ("query", "key", "value")
    )
    scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(WIDTH / HEADS))
    mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v).reshape(x.shape)
    x = norm(f"{layer}attention.output", x + dense(w, f"{layer}attention.output.dense", mixed))
    inner = dense(w, f"{layer}intermediate.dense", x)
    inner = inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
    return norm(f"{layer}output", x + dense(w, f"{layer}output.dense", inner))
