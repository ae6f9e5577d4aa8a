"""One context or embedder over several copies of the weights, each with a loop of its own."""
