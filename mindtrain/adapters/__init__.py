"""LoRA, freezing and new tokens. They are applied to a built model, and know nothing of its family or its task."""
