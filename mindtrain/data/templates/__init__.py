"""The one renderer: from a conversation to tokens, and to the spans of them that are taught."""
