"""Compacts finished journal segments into Parquet parts."""
