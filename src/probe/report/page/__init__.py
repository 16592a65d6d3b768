"""A run or a comparison as one HTML file, which needs no server and no network."""
