"""The intermediate representation: types, op schemas and graphs, as plain data."""
