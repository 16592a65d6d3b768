"""Trouble in the training while every value is still finite. The option `monitors` turns these checks on."""
