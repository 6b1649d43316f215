"""What a run learns of its scores and features: observed in each batch, summed up at the commit."""
