"""Attention over packs of sequences that share their prefixes."""
