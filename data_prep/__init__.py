"""Users' files in; checked, cached datasets and their collators out."""
