"""The OpenAI- and Anthropic-compatible API through which an agent in a sandbox calls the policy."""
