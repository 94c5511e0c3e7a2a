"""What `code_tests` is made of. `bubblewrap` starts `harness`, whose imports need only Python's own library."""
