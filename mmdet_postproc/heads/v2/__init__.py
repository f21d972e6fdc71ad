"""How mmdet 2 passes boxes around."""
