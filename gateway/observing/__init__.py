"""What the gateway tells of itself: metrics, traces and a log line for each request."""
