"""The torch code of `llm`. Only ranks import it."""
