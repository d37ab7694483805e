"""The model that is being compressed, held on onnx-ir.

`prepare` turns an export into a `Network`, and `layer_detection` finds its layers. `partial` runs
any part of it, `costs` counts its work, and `editor` makes changed copies. `footprint` holds the
terms in which techniques describe their changes, and `structure` finds what can be pruned.
"""
