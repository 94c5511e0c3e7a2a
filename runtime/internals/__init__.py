"""Other libraries' private parts, each library behind one module."""
