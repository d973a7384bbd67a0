"""The local web page of `eusr ui`."""
