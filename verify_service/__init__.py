"""The verifier: scores drafts with the target model, and decides what is accepted."""
