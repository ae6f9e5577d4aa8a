"""One model with and without an adapter: python examples/lora.py MODEL.gguf ADAPTER.gguf"""

import sys

import llamapy

model = llamapy.Model(sys.argv[1])
adapter = model.adapter(sys.argv[2])
base, tuned = model.context(), model.context(adapters={adapter: 1.0})


def reply(context: llamapy.Context) -> str:
    return context.generate("Once upon a time", max_tokens=16, temperature=0).text


print(f"base:    {reply(base)!r}\nadapted: {reply(tuned)!r}")
tuned.set_adapters(None)
print("Restored:", reply(tuned) == reply(base))
