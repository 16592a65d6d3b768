"""A run in a bounded number of figures, for drawing. Where many values share a cell, the worst one stands."""
