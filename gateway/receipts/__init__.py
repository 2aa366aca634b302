"""Receipts: all that is needed to reproduce a reply, and their audit."""
