"""The one training loop that every script shares. It knows no model."""
