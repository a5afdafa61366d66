"""Graph shards, batches, and the blocks that the model computes over."""
