"""Turns verified tokens into a reply's pieces, and holds those until its client reads them."""
