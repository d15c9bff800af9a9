"""What the scripts of GraphDoc and LineNet share."""
