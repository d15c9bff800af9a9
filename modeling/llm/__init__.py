"""Any transformers causal language model: templates, the fast forward pass, tuners and export."""
