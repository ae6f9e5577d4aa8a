"""Requests from asyncio tasks, or from a list, share each step of one context."""

import asyncio

import llamapy

context = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0").context()
chats = [
    [{"role": "user", "content": f"What is the capital of {country}?"}]
    for country in ("France", "Italy", "Japan", "Spain")
]


async def main() -> None:
    for reply in await asyncio.gather(*(context.agenerate(c, max_tokens=10, temperature=0) for c in chats)):
        print(reply)


asyncio.run(main())

for reply in context.generate_many(chats, max_tokens=10, temperature=0):
    print(reply.usage)
