"""How mmdet 3 passes boxes around."""
