"""The web launcher. It starts scripts and reads run folders, and knows the scripts only by their option classes."""
