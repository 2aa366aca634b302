"""`seedspec generate --input --output`: a file of requests, to a file of rows."""
