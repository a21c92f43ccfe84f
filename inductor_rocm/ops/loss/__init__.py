"""A model's head and its cross entropy, computed a few rows at a time without the logits."""
