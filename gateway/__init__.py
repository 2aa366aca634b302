"""The gateway: owns every request, and drives the workers round by round."""
