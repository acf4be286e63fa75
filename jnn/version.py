"""The version of jnn."""

VERSION = "0.2.0.dev0"
