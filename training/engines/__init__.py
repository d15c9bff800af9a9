"""A model with its optimizer, behind the same calls for one process, DDP and ZeRO."""
