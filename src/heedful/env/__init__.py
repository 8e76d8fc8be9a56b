"""What an environment is: its sizes, its spaces and its time steps."""
