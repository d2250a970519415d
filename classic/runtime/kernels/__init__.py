"""The only code that calls private APIs. Each is checked before use, and has a public way beside it."""
