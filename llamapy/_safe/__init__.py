"""One owner for each native pointer, and every check that must precede a C call."""
