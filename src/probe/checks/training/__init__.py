"""Trouble while every value is still finite."""
