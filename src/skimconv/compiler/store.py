"""What all the graphs of one wrapper share, whatever the sizes of their inputs."""


class Store:
    """Constants, packed weights and the arena."""
