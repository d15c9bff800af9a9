"""Plans an edit, fills in its frames, and makes them audible."""
