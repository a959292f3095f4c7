"""Upgrades the files and the pickles that users stored with earlier releases."""
