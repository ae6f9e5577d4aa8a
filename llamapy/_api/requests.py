"""The options of a generation, and a prompt that carries its own."""

from typing import Annotated

from typing_extensions import Unpack

from .._loop.requests import LogitsProcessor
from .._prompt.prepare import Prompt
from .._prompt.reply_spec import ChatOptions
from .._reply.spec import ReplyOptions, SchemaOption
from .._safe.sampler import SamplingOptions
from .._util.options import Option, check_names, options_of, takes


class OtherOptions(SamplingOptions, ReplyOptions, ChatOptions, total=False):
    """The options of a generation, all but `schema`."""

    max_tokens: Annotated[
        int | None,
        Option(None, "The longest reply. By default, until the model stops or the context is full."),
    ]
    max_length: Annotated[
        int | None,
        Option(None, "The most tokens of the prompt and the reply together. By default the context's.", 1),
    ]
    logprobs: Annotated[
        int | None, Option(None, "Report each token's log-probability, and this many of the likeliest.")
    ]
    logits_processor: Annotated[
        LogitsProcessor | None,
        Option(
            None,
            "A function from the tokens so far and the next token's logits to the logits to sample from.",
        ),
    ]
    cache_prompt: Annotated[
        bool, Option(True, "Start from cached tokens, and leave these for later requests.")
    ]


@options_of("context.generate")
class GenerateOptions(OtherOptions, SchemaOption, total=False):
    """The keyword arguments of `Context.generate` and its relatives."""


class Request:
    """An item of `generate_many`, whose options win over the call's.

    An unknown option is a `TypeError` at once. A bad value fails the request in its turn, as a bad prompt
    does.
    """

    @takes(GenerateOptions)
    def __init__(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> None:
        check_names(GenerateOptions, options)
        self.prompt, self.options = prompt, options

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"llamapy.Request({self.prompt!r}{options})"
