"""What the commands do: from a prior, a table and labels to a folder of results, and onward."""

CHECKPOINT = "model.safetensors"
