"""An agent's loop: the model calls typed functions until it has an answer."""

from typing import Any, Literal

import llamapy


def weather(city: Literal["Lima", "Oslo", "Paris"]) -> str:
    """Today's weather in a city."""
    return f"It is sunny in {city}."


context = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0").context()
chat: list[dict[str, Any]] = [{"role": "user", "content": "What is the weather in Oslo?"}]

for step in range(5):
    # A model this small does not call a tool unless it must.
    choice = "weather" if step == 0 else "auto"
    reply = context.generate(chat, tools=[weather], tool_choice=choice, max_tokens=64, temperature=0)
    chat.append(reply.message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        print(call.name, call.arguments)
        chat.append({"role": "tool", "tool_call_id": call.id, "content": call.run([weather])})
print(reply.text)
