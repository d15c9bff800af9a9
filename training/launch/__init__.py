"""What a launch settles before it trains, and how its ranks start, stop and fail."""
