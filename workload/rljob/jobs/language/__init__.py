"""Jobs that train, evaluate or sample a language model."""
