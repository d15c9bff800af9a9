"""What the language-model scripts share: their options, and how those become data and a model."""
