"""Faster or leaner forms of a stock model's layers, with the same results."""
