"""The library of the language-model scripts is now the package `llm_training`."""
