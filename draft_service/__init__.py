"""The draft service: guesses at the target's next tokens. No guess can change a reply."""
