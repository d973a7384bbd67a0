"""The tables and figures of `eusr compare`."""
