"""A typed Python function as a tool."""

from typing import Any, Literal

import llamapy

# SmolLM2's own template ignores tools. Models such as Qwen, Llama 3 and Mistral need no such help.
TEMPLATE = """\
<|im_start|>system
You can call these tools: {{ tools | tojson }}
Write a call as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
<|im_start|>assistant

"""


def weather(city: Literal["Lima", "Oslo", "Paris"]) -> str:
    """Today's weather in a city."""
    return f"It is sunny in {city}."


model = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0", chat_template=TEMPLATE)
context = model.context()
chat: list[dict[str, Any]] = [{"role": "user", "content": "What is the weather in Oslo?"}]

reply = context.generate(chat, tools=[weather], tool_choice="required", temperature=0)
chat.append(reply.message)
for call in reply.tool_calls:
    print(call.name, call.arguments)
    chat.append({"role": "tool", "tool_call_id": call.id, "content": weather(**call.arguments)})
print(context.generate(chat, tools=[weather], tool_choice="none", max_tokens=24, temperature=0))
