"""Execute a graph in torch, in batches and shards, with a hook on every layer's output."""
