"""Makes models to ship from checkpoints and from other models. It needs neither the data nor a GPU."""
