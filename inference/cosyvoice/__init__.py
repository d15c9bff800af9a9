"""From text to speech tokens, and from those to sound."""
