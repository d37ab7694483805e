"""Read a model's outputs and a table's labels in the form that metrics work on.

For classes, start at `classes.ClassReader`, which gives `class_predictions`. It lines outputs up
with labels by `tokens` or `pixels`. For detection, start at `box_matching.BoxMatcher`, which joins
the predicted `boxes` to the true `annotations`. Both use `class_mapping` to turn the table's labels
into the model's class numbers.
"""
