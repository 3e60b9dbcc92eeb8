"""Readers, the column schema and the writer for users' files."""
