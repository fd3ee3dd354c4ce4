"""Forward mode, derived from the reverse rules by transposition."""
