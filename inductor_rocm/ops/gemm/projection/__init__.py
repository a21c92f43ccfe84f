"""A few rows' matmuls, in one launch with their norm and with what pairs their results."""
