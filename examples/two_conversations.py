"""Two conversations in two contexts, over one copy of the weights."""

import llamapy

model = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")

with model.context() as alice, model.context() as bob:
    chats: dict[str, list[dict[str, str]]] = {"Alice": [], "Bob": []}
    for name, context, question in [
        ("Alice", alice, "What is the capital of France?"),
        ("Bob", bob, "Name three fruits."),
        ("Alice", alice, "And what is the capital of Italy?"),
        ("Bob", bob, "Which of them is yellow?"),
    ]:
        chats[name].append({"role": "user", "content": question})
        print(f"{name}: {question}\n> ", end="")
        stream = context.stream(chats[name], max_tokens=48, temperature=0)
        for chunk in stream:
            print(chunk.text, end="", flush=True)
        chats[name].append(stream.completion.message)
        usage = stream.completion.usage
        print(f"\n  ({usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached)\n")
