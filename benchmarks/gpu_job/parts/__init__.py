"""The parts of the job. Each is a function of the job and of its own record."""
