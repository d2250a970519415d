"""The bundled data sets. This folder is installed as `rlhf.bundled`."""
