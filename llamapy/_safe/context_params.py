"""A context's options, and the checks that turn them into parameters which the engine survives."""

import warnings
from typing import Annotated, Any, Literal, NamedTuple

from typing_extensions import TypedDict

from .. import native
from .._util import host
from .._util.errors import Error
from .._util.options import Option, resolve
from .._util.wording import worded
from .model import ModelHandle, constant, constant_name

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]
Params = native.llama_context_params
Pooling = Literal["mean", "cls", "last", "rank", "none"]

CELLS = 256  # the engine rounds a cache up to a multiple of this
INITIAL_N_CTX = 4096  # of a context that grows, which the fit leaves room for on the GPUs
_INITIAL_ON_CPU = 1024  # where growing is cheap, and what is not taken is free for others
MAX_N_CTX = 2**24
SCORED_ROWS = 64  # rows of logits that a step may ask for, which bounds the memory of `score`
# In the metadata of our own conversions. Each prompt's key ends with its name.
TRUNCATION_KEY = "sentence_transformers.max_seq_length"
PROMPTS_KEY = "sentence_transformers.prompts."
DEFAULT_PROMPT_KEY = "sentence_transformers.default_prompt_name"
INCLUDE_PROMPT_KEY = "sentence_transformers.include_prompt"  # in the mean of the tokens
_DEFAULT_N_SEQ, _DEFAULT_N_SEQ_ON_GPU = 8, 32
_DEFAULT_N_UBATCH = 512
_LEAST_STEP, _STEP_FOR_EACH_THREAD = 128, 16  # tokens, on a CPU
_DEFAULT_TEXT = 2048
_TEXTS_PER_BATCH = 64


class ComputeOptions(TypedDict, total=False):
    n_threads: Annotated[
        int | None,
        Option(None, "CPU threads. By default, a share of the performance cores that are free.", 1, 512),
    ]
    flash_attn: Annotated[
        bool | Literal["on", "off", "auto"],
        Option("auto", "llama.cpp's flash attention. Auto has it on GPUs, and llamapy's own on the CPU."),
    ]


class CacheOptions(ComputeOptions, total=False):
    n_ctx: Annotated[
        int | None,
        Option(
            None,
            "Tokens to reserve, over all sequences. By default the context grows to the model's length.",
            1,
            MAX_N_CTX,
        ),
    ]
    n_seq_max: Annotated[
        int | None,
        Option(None, "Requests that run at once. By default 8, or 32 for a dense model on a GPU.", 1, 256),
    ]
    n_batch: Annotated[int, Option(2048, "The most tokens in one call to the engine.", 1, 2**16)]
    n_ubatch: Annotated[
        int | None,
        Option(
            None,
            "The most tokens that the engine computes at once. By default 512, or what an image needs.",
            1,
            2**16,
        ),
    ]
    type_k: Annotated[CacheType, Option("f16", "How the cache stores keys.")]
    type_v: Annotated[CacheType, Option("f16", "How it stores values. Quantized types need flash attention.")]
    offload_kqv: Annotated[bool, Option(True, "Keep each layer's cache on its GPU.")]
    op_offload: Annotated[bool, Option(True, "Let a GPU compute long prompts for the layers on the CPU.")]
    kv_unified: Annotated[
        bool | None,
        Option(
            None,
            "One cache for all requests, or `n_ctx` / `n_seq_max` tokens for each. None follows the load.",
        ),
    ]
    swa_full: Annotated[
        bool,
        Option(False, "Give sliding-window layers a cache of `n_ctx` tokens, and not just their windows."),
    ]
    moe_cache_size: Annotated[
        int, Option(0, "Bytes of GPU memory that cache the experts kept in main memory.", 0, 2**50)
    ]
    rope_scaling_type: Annotated[
        Literal["none", "linear", "yarn"] | None, Option(None, "How RoPE stretches positions.")
    ]
    rope_freq_base: Annotated[float | None, Option(None, "RoPE's base frequency.", 1, 1e12)]
    rope_freq_scale: Annotated[float | None, Option(None, "RoPE's frequency scale.", 1e-6, 1000)]
    yarn_ext_factor: Annotated[float | None, Option(None, "YaRN's extrapolation mix.", 0, 1000)]
    # There is no yarn_attn_factor: under YaRN, the engine overwrites it.
    yarn_beta_fast: Annotated[float | None, Option(None, "YaRN's low correction dimension.", 0.001, 1e6)]
    yarn_beta_slow: Annotated[float | None, Option(None, "YaRN's high correction dimension.", 0.001, 1e6)]
    yarn_orig_ctx: Annotated[int | None, Option(None, "The context length before YaRN.", 1)]


ROPE_OPTIONS = tuple(name for name in CacheOptions.__annotations__ if name.startswith(("rope_", "yarn_")))


class DraftRole(NamedTuple):
    """What speculative decoding asks of a context."""

    n_rs_seq: int = 0  # how many tokens its recurrent state must be able to step back
    feeds_mtp: bool = False  # it hands its hidden states to MTP layers
    is_mtp: bool = False  # it runs those layers, and no others


NO_ROLE = DraftRole()


def _common(model: ModelHandle, options: ComputeOptions) -> Params:
    model.check_open()
    if model.options["vocab_only"]:
        raise Error(worded("this model was loaded with `vocab_only=True`, so it has no weights to run"))
    if model.has_encoder and model.has_decoder:
        raise Error(f"encoder-decoder models such as {model.architecture} are not supported")
    params = native.llama_context_default_params()
    params.n_threads = params.n_threads_batch = options["n_threads"] or host.cores()
    params.flash_attn_type = {
        "auto": native.LLAMA_FLASH_ATTN_TYPE_AUTO,
        **dict.fromkeys(("on", True), native.LLAMA_FLASH_ATTN_TYPE_ENABLED),
        **dict.fromkeys(("off", False), native.LLAMA_FLASH_ATTN_TYPE_DISABLED),
    }[options["flash_attn"]]
    params.kv_unified = params.no_perf = True
    return params


def generates(model: ModelHandle) -> bool:
    return model.is_causal and model.has_decoder and not model.has_encoder and not model.is_diffusion


def n_ctx_limit(model: ModelHandle, options: CacheOptions) -> int:
    return options["n_ctx"] or min(model.n_ctx_train or INITIAL_N_CTX, MAX_N_CTX)


def _n_ubatch(model: ModelHandle, options: CacheOptions) -> int:
    return options["n_ubatch"] or max(_DEFAULT_N_UBATCH, model.image_batch)


def _default_n_seq(model: ModelHandle, options: CacheOptions) -> int:
    """Choose how many requests run at once.

    A GPU takes more requests at little cost, unless each brings experts, state or a window of its own.
    """
    is_dense = not (model.has_experts or model.is_recurrent or model.is_hybrid or model.n_swa)
    is_cheap = is_dense and model.layout.n_gpu_layers and options["kv_unified"] is not False
    return _DEFAULT_N_SEQ_ON_GPU if is_cheap else _DEFAULT_N_SEQ


def long_rope_threshold(model: ModelHandle) -> int:
    """Return the largest cache of one sequence for which a LongRoPE model takes its short factors, or else 0.

    The engine chooses the factors by the size of the cache, and not by the length of the sequence.
    """
    if "rope_factors_long.weight" not in model.file.tensors:
        return 0
    stated = model.metadata.get(f"{model.architecture}.rope.scaling.original_context_length", "")
    original = int(stated) if stated.isdecimal() else model.n_ctx_train
    return original - original % CELLS


def _initial_size(model: ModelHandle, options: CacheOptions) -> int:
    """Choose the size that a growing context starts at. Its keys must be those of its largest size."""
    usual = INITIAL_N_CTX if model.layout.gpus else min(INITIAL_N_CTX, _INITIAL_ON_CPU)
    size, limit = max(usual, _n_ubatch(model, options)), n_ctx_limit(model, options)
    n_streams = (
        options["n_seq_max"] or _default_n_seq(model, options) if options["kv_unified"] is False else 1
    )
    return min(max(size, n_streams * least_length(model, limit // n_streams)), limit)


def least_length(model: ModelHandle, longest: int) -> int:
    """Return the shortest cache of one sequence that makes the same keys as one of `longest` tokens."""
    threshold = long_rope_threshold(model)
    return threshold + CELLS if 0 < threshold < longest else 0


def prompt_step(model: ModelHandle, options: CacheOptions, n_ubatch: int, n_batch: int) -> int:
    """Choose a step's tokens for a prompt that runs alone: the fewest that keep its speed.

    A new request waits for the step to end. Several GPUs overlap only within a step, and experts need many
    tokens, since each gets few of them.
    """
    if len(model.layout.gpus) > 1:
        return n_batch
    if model.layout.gpus or model.has_experts or options["n_ubatch"]:
        return n_ubatch
    return min(n_ubatch, max(_LEAST_STEP, _STEP_FOR_EACH_THREAD * (options["n_threads"] or host.cores())))


def for_generation(
    model: ModelHandle, options: CacheOptions, size: int | None = None, role: DraftRole = NO_ROLE
) -> Params:
    """Return the parameters of a context that holds `size` tokens, by default those that it starts with.

    Raises `ValueError` for options that conflict, and `Error` for a model that cannot generate.
    """
    params = _common(model, options)
    if model.file.is_mtp_only and not role.is_mtp:
        raise Error("this file has only MTP layers; pass its Model as the draft of the model that it is for")
    if not generates(model):
        raise Error(f"this {model.architecture} model does not generate text token by token; try embedder()")
    if f"{model.architecture}.pooling_type" in model.metadata:
        params.pooling_type = native.LLAMA_POOLING_TYPE_NONE
    n_ubatch = _n_ubatch(model, options)
    params.n_ctx = size or options["n_ctx"] or _initial_size(model, options)
    params.n_batch = min(options["n_batch"], params.n_ctx)
    params.n_ubatch = min(n_ubatch, params.n_batch)
    params.n_seq_max = options["n_seq_max"] or min(_default_n_seq(model, options), params.n_ubatch)
    if params.n_seq_max > params.n_ubatch:
        raise ValueError(
            worded(
                "`n_seq_max={}` needs `n_ctx`, `n_batch` and `n_ubatch` to be at least as large, but "
                "the smallest is {}",
                params.n_seq_max,
                params.n_ubatch,
            )
        )
    native.llamapy_limit_outputs(params, min(params.n_batch, params.n_seq_max + SCORED_ROWS))
    params.n_rs_seq = min(role.n_rs_seq, max(0, params.n_ubatch - 2))  # a draft must fit one micro-batch
    if role.is_mtp:
        params.ctx_type = native.LLAMA_CONTEXT_TYPE_MTP

    params.type_k = constant("GGML_TYPE_", options["type_k"])
    params.type_v = constant("GGML_TYPE_", options["type_v"])
    params.offload_kqv, params.op_offload = options["offload_kqv"], options["op_offload"]
    params.kv_unified = options["kv_unified"] is not False
    # Each sequence needs a window of its own, which saves nothing if those add up to the whole cache.
    windows = model.n_swa * params.n_seq_max + params.n_ubatch
    params.swa_full = options["swa_full"] or not model.n_swa or windows >= params.n_ctx
    _set_rope(params, model, options)
    _set_moe_cache(params, model, options["moe_cache_size"])
    return params


def for_draft(target: CacheOptions) -> CacheOptions:
    """Return the options of a draft model's context, from those of the context that it drafts for."""
    sizes = {name: dict(target)[name] for name in ("n_ctx", "n_seq_max", "n_ubatch")}
    return resolve(
        CacheOptions, sizes | {"n_batch": target["n_ubatch"] or _DEFAULT_N_UBATCH, "swa_full": True}
    )


def for_mtp(target: CacheOptions) -> CacheOptions:
    """Return the options for MTP layers, whose cache mirrors their target's, cell for cell."""
    return {**target, "swa_full": True, "moe_cache_size": 0}


def _set_moe_cache(params: Params, model: ModelHandle, size: int) -> None:
    if size and not (model.has_experts and model.layout.n_gpu_layers):
        raise ValueError(
            worded("`moe_cache_size` cannot be honoured: it needs a model of experts, with layers on a GPU")
        )
    if size and not native.llamapy_set_moe_cache(params, size):
        raise Error(worded("`moe_cache_size` cannot be honoured: this llama.cpp is too old to cache experts"))


def warn_if_past_training(model: ModelHandle, options: CacheOptions, max_length: int) -> None:
    is_stretched = any(options.get(name) not in (None, "none") for name in ROPE_OPTIONS)
    if max_length > model.n_ctx_train > 0 and model.rope_type != "none" and not is_stretched:
        warnings.warn(
            worded(
                "`n_ctx={}` lets a request pass the {:,} tokens that this model was trained on, where "
                "its replies turn to noise. Leave `n_ctx` out, or set `rope_scaling_type`.",
                options["n_ctx"],
                model.n_ctx_train,
            ),
            stacklevel=5,
        )


def _set_rope(params: Params, model: ModelHandle, options: CacheOptions) -> None:
    given = {name: value for name in ROPE_OPTIONS if (value := dict(options)[name]) is not None}
    scaling = options["rope_scaling_type"] or model.metadata.get(f"{model.architecture}.rope.scaling.type")
    for name, value in given.items():
        if model.rope_type == "none":
            raise ValueError(worded("`{}` cannot be honoured: this model does not use RoPE", name))
        if name.startswith("yarn_") and scaling != "yarn":
            raise ValueError(worded('`{}` cannot be honoured without `rope_scaling_type="yarn"`', name))
        setattr(
            params, name, constant("LLAMA_ROPE_SCALING_TYPE_", value) if isinstance(value, str) else value
        )
    if scaling == "none" and given.get("rope_freq_scale", 1) != 1:  # the engine would ignore the scale
        if options["rope_scaling_type"]:
            raise ValueError(worded('`rope_freq_scale` cannot be honoured with `rope_scaling_type="none"`'))
        params.rope_scaling_type = native.LLAMA_ROPE_SCALING_TYPE_LINEAR


def pooling(model: ModelHandle, asked: Pooling | None) -> Pooling:
    """Choose the pooling. Raises `ValueError` and `Error` for one that the model cannot do."""
    stated = model.metadata.get(f"{model.architecture}.pooling_type", "")
    wanted: Any = constant_name("LLAMA_POOLING_TYPE_", int(stated) if stated.isdecimal() else 0)
    has_head = any(name.startswith("cls.") for name in model.file.tensors)
    usual: Pooling = "rank" if has_head else "mean"
    chosen: Pooling = asked or (wanted if wanted in ("mean", "cls", "last", "rank") else usual)
    if chosen == "rank" and not has_head:
        raise ValueError(worded('`pooling="rank"` needs a model with a classifier, such as a cross-encoder'))
    return chosen


def embedding_length(model: ModelHandle, asked: int | None) -> int:
    """Return the longest text. Past its training length a model's vectors are noise, or the engine aborts."""
    trained = model.n_ctx_train or _DEFAULT_TEXT
    if asked and asked > trained:
        raise ValueError(
            worded("`n_ctx={}` is more than the {} tokens that this model takes", asked, trained)
        )
    return asked or min(trained, _DEFAULT_TEXT)


def truncation_length(model: ModelHandle, asked: int | None) -> int:
    """Say where to cut a long text. Many models were tuned on shorter texts than they have positions for."""
    longest, stated = embedding_length(model, asked), model.metadata.get(TRUNCATION_KEY, "")
    return min(longest, int(stated)) if stated.isdecimal() and not asked else longest


def for_embedding(model: ModelHandle, options: ComputeOptions, pooling: Pooling, n_tokens: int) -> Params:
    """Make an embedder's parameters.

    Every text must fit one micro-batch: the engine aborts on a longer one, or pools only its end.
    """
    params = _common(model, options)
    params.n_seq_max = min(_TEXTS_PER_BATCH, n_tokens)
    # The engine fails to lay out a batch that its sequences do not divide evenly.
    params.n_ctx = params.n_batch = params.n_ubatch = n_tokens + -n_tokens % params.n_seq_max
    params.embeddings = True
    params.pooling_type = constant("LLAMA_POOLING_TYPE_", pooling)
    return params
