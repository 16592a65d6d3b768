"""The monitors that read tensors of their own accord: spectra and attention."""
