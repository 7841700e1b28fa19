"""Object detection: decode a detector's outputs to boxes, and score them as the COCO benchmark does."""
