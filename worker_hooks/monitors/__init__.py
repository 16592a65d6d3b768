"""Monitors compute metrics beyond a tensor's statistics: the spectra of weights and inputs, and attention scores."""
