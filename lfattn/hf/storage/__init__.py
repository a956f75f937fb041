"""Saving and loading: the config entry, adapters, and what earlier releases stored."""
