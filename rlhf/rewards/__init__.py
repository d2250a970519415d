"""Rewards: built in, or Python functions in TRL's convention, alone or as a weighted mix."""
