"""One intake for every trainer: files, folders, Hub ids and objects become tables of examples."""
