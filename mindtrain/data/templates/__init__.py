"""Rendering a conversation as tokens through a template, and finding the spans of tokens that are supervised."""
