"""One verifier's rounds: what runs, how much is drafted, and what is committed."""
