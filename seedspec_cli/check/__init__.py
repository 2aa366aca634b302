"""`seedspec check`: tests whether any OpenAI-compatible server's replies repeat."""
