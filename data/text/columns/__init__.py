"""Which column has which role: in layouts that are known by name, and as a refusal suggests."""
