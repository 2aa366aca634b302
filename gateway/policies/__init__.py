"""Which policies are served, which requests hold them, and how they are changed."""
