"""What the readers of pictures and their labels share."""
