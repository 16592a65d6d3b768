"""Reduces a run of any size to a bounded number of values, for the page's charts.

Where many ranks or steps share a cell, the worst value is kept, so that one bad rank is never averaged away.
"""
