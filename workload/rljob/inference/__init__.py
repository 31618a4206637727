"""Inference engines, vLLM and transformers, which sample replies. Prompts and replies are token ids, never text."""
