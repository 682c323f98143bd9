"""A model as a graph of plain nodes: capturing it, fusing it and running it."""
