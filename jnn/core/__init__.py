"""What a layer is, and how layers are put together. There is no mathematics here."""
