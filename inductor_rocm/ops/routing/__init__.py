"""The ops that send tokens to experts: `topk`, `sort` and `histc`."""
