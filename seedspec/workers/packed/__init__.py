"""Rounds as they travel on a worker's stream: one array for each field, and no message for an
entry or a token. The protos document each field.

Arrays whose lengths don't fit together raise PackingError.
"""
