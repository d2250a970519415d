"""Scripts to copy and edit. This folder is installed as `rlhf.recipes`."""
