"""Work out from a graph which stored bits make each weight, and by what arithmetic."""
