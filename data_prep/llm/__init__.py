"""Conversations and documents, from the shapes and files that users have to cached token rows."""
