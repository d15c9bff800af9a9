"""Chat templates: from a conversation to text, and which parts of it are trained."""
