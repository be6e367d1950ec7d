"""OpenAI's and Anthropic's APIs in front of an episode's dialogue, so that an outside agent trains unchanged."""
