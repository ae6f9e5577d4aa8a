"""Label the rows of a data frame, and search them in any language. It can be pasted into a notebook."""

from typing import Literal

import pandas as pd

import llamapy

table = pd.DataFrame(
    {
        "text": [
            "I was charged twice this month.",
            "My parcel has not arrived yet.",
            "The app crashes when I open it.",
            "Thank you, the refund came today!",
        ]
    }
)
questions = {
    "team": llamapy.Question("Which team should handle this?", Literal["billing", "shipping", "technical"]),
    "complaint": llamapy.Question("Is the writer complaining?"),
}

context = llamapy.Model.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "q8_0").context()
decisions = list(context.decide_many(table["text"], questions, progress=True))
table["team"] = [each["team"].value for each in decisions]
table["complaint"] = [each["complaint"].probabilities[True] for each in decisions]
print(table.round(2))

model = llamapy.Model.from_pretrained("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
embedder = model.embedder()
vectors = embedder.embed(table["text"], progress=True)
for query in ("¿Dónde está mi paquete?", "アプリが落ちます"):
    print(query, "->", table["text"][(vectors @ embedder.embed(query)[0]).argmax()])
