"""Language models: finding their files, loading them, LoRA adapters, and their chat and tool-call formats."""
