"""The mmdet configs of the toy detector. A package only so that wheels carry them."""
