"""Loading the compiled module, the table of patches, and the blocks."""
