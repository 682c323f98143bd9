"""What every room shares: problems, plans, regions, layouts, memory and caches."""
