"""Typed, validated settings. Imports nothing heavy, so that --help is instant."""
