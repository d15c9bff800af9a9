"""Scanned pages with their text regions, for GraphDoc."""
