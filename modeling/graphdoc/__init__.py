"""GraphDoc: encodes a page as a graph of its text regions."""
