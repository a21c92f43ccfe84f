"""`explain` for a model of transformers or diffusers, of which only the config is read."""
