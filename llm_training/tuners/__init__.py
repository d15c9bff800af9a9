"""Which weights train, and how: adapters, and the optimizers that save memory."""
