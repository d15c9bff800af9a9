"""Uses trained models. `trainyard.load` and the scripts that take a trained model share this code."""
