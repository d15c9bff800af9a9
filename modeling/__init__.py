"""Networks, losses, decoding, and weight import and export. Nothing here knows of Accelerate or datasets."""
