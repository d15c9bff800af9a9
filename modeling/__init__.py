"""Networks, losses, decoding, and weight import and export. Nothing here knows of Accelerate or datasets."""

import os

# On a GPU, transformers would download kernels from the hub and run them, and fail without a network. It reads this
# variable when its first model is imported. A user who wants those kernels sets it to YES.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
