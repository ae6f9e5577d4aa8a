"""Find candidates with embeddings, then order them with a cross-encoder."""

import llamapy

documents = ["Llamas live in the Andes.", "Bread needs yeast.", "A llama eats grass.", "Oslo is cold."]
query = "Where do llamas come from?"

embedder = llamapy.Model.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").embedder()
similarity = embedder.embed(documents) @ embedder.embed([query])[0]
candidates = [documents[index] for index in similarity.argsort()[-2:]]

reranker = llamapy.Model.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2").embedder()
print("Best:", candidates[reranker.rerank(query, candidates).argmax()])
