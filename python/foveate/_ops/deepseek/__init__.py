"""DeepSeek's sparse attention: the indexer, sparse MLA, its FP8 cache and the indexer's loss."""
