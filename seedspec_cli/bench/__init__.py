"""`seedspec bench`: times any OpenAI-compatible servers, by turns."""
